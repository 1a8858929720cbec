"""Statistics that compare runs."""
