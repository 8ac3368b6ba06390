"""Finds a model's repeated blocks, and installs and removes a forward on them."""
