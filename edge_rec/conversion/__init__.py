"""Checkpoint to GGUF, with quantization."""
