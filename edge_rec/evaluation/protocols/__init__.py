"""Evaluation as other projects do it, which `--protocol` selects."""
