"""Recompute, measuring what it saves, and the chunked loss."""
