"""Training a small recommender from scratch."""
