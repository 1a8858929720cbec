"""Training a small model from scratch: a ranker first, and then a Llama that learns from it."""
