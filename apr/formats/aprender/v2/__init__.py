"""aprender's later layout: a 64-byte header, JSON metadata, a sorted binary index and aligned tensors."""
