"""Finds the blocks of a model, and wraps their forward in the engine and recompute."""
