"""Interleaved timing, and the state of the machine while it runs."""
