"""Choices for training and for codes. Importing this imports nothing heavy."""

from typing import Literal

Device = Literal["cpu", "mps", "cuda"]

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
COOCCURRENCE = "cooccurrence"
