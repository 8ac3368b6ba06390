"""Hydra configs for `memopt train`."""
