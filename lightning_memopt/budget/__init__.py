"""Holds a run to `memory_budget`: measures its steps, and finds the fastest plan that fits."""
