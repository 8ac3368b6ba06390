"""Hooks into the user's optimizer, probes it, and has it step in chunks or in the backward pass."""
