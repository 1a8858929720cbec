"""The steps that compression methods are made of. `compression/methods.py` describes them."""
