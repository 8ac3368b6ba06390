"""Takes the measurements of `MemoryReport`, and writes its page."""
