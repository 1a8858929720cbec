"""Comparing runs: statistics, the verdict, tables and pictures."""
