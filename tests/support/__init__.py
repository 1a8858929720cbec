"""Real tiny datasets, checkpoints and GGUF files, and the independent answers they are held to."""
