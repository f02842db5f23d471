"""Between Hugging Face models and the GGUF files that llama.cpp runs."""
