"""Predicts what a model's state costs under each backend, without importing that backend."""
