"""The map stage: each tensor's role, and its name and row order in the output format."""
