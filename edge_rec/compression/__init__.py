"""Calibration and the methods that make a model smaller."""
