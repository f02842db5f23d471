"""What a model needs beside its weights: vocabularies, labels, filterbanks and settings."""
