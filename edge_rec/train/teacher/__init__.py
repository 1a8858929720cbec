"""Training in two stages: a teacher that ranks items, then a plain Llama that imitates it."""
