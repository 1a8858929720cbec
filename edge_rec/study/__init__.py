"""Studies: a TOML file that chains training, compression, conversion and evaluation."""
