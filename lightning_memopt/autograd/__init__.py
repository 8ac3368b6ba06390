"""Walks autograd's graph, and watches what it saves."""
