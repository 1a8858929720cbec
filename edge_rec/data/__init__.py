"""Reads, writes and splits datasets."""
