"""Holds the backends for data parallelism, behind the interface in `base.py`."""
