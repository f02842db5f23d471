"""The formats other than APRN, and telling all of them apart by their content."""
