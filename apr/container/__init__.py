"""The APRN container: its header, and the streamed and plain layouts."""
