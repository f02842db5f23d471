"""Bytes in and out: maps, files, memory, file objects and URLs, and atomic replacement."""
