"""What every package shares: errors, progress, files and the model families."""
