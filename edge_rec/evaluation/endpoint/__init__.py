"""Evaluation of a model behind an OpenAI-style endpoint."""
