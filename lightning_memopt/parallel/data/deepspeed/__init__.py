"""Runs ZeRO on DeepSpeed."""
