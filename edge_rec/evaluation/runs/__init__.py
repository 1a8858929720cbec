"""Run folders: their records, their identity, and writing and reading them."""
