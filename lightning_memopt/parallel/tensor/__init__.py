"""Placements layers over ranks, as Megatron does."""
