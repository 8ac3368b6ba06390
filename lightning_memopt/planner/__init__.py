"""Predicts a step's memory and time without running it, and finds the fastest settings within a budget."""
