"""Reading a dense GGUF file back as a checkpoint."""
