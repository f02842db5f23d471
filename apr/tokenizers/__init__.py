"""Tokenizers, between Hugging Face's files and GGUF's keys."""
