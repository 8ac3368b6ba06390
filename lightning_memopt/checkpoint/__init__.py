"""One logical state for every checkpoint format, and for a live run."""
