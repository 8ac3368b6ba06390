"""What `MemoryReport` measures, and the page that it writes."""
