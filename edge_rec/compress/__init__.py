"""Calibration and the low-rank methods."""
