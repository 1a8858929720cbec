"""Training a small recommender from scratch, and tuning a pretrained one."""
