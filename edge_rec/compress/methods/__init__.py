"""One module for each compression method."""
