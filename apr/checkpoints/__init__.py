"""The unpack stage: checkpoints that another tool has quantized."""
