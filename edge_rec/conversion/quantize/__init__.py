"""Choosing the type of each tensor, and rounding the weights to it."""
