"""From a source to a file: choosing types, the targets, shards, the Writer, and comparing models."""
