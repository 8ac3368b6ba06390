"""Computes the loss of a vocabulary projection in chunks."""
