"""Splits layers over ranks, as Megatron does."""
