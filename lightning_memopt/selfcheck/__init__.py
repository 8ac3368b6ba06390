"""Holds the checks of `memopt check`, and the processes that they run in."""
