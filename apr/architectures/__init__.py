"""The model families, and how each corresponds to its GGUF form."""
