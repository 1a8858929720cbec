"""Logs and item files as people have them, and their way to a dataset."""
