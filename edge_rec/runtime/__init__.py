"""Serving a GGUF file: the two engines and the search over them."""
