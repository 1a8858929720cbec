"""Reads logs and item files in the forms in which people have them."""
