"""The `memopt` command."""
