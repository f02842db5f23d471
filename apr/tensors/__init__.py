"""A model as lazy tensors: what every format opens as, the operations on it, and what reads from it."""
