"""Saves and restores the position in the training data."""
