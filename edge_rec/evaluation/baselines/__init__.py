"""The baselines that need no network."""
