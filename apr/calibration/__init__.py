"""Running a language model on a text, one layer at a time. Most of it needs the torch extra."""
