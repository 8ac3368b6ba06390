"""A module per checkpoint format."""
