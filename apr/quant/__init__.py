"""Quantized tensors, and conversions between floating and block types."""
