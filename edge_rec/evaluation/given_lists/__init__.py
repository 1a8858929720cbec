"""Scoring of the lists that another system made."""
