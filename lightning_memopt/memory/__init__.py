"""Recompute, and measuring what it saves."""
