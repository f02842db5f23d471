"""Hugging Face's formats: safetensors, PyTorch checkpoints, model folders and the Hub."""
