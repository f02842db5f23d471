"""From a source to a file: the stages in order, the destination, the Writer and the report."""
