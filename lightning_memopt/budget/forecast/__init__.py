"""Predicts a step that has not run, from a trace on fake tensors. Only `memopt plan` uses it."""
