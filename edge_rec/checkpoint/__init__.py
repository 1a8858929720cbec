"""Dense and factored Hugging Face checkpoints."""
