"""How a model's logits become an item's probability."""
