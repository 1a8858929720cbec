"""The steps that compression methods are made of. `compress/methods.py` describes them."""
