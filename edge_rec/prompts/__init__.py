"""Histories as prompt tokens, items as token paths, and the catalogue's trie."""
