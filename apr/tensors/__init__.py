"""The source interface that every format opens as, and what reads from it."""
