"""The formats other than APRN, and detecting any format by its content."""
