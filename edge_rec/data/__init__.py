"""Datasets, their files and the leave-one-out split."""
