"""Change the catalogue of a GGUF file without training."""
