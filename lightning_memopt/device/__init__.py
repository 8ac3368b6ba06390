"""Measures the memory of a device."""
