"""Savings that change what is learned, and so are made only when asked for by name. They come from bitsandbytes."""

import importlib
from typing import Any

from lightning_memopt import MemOptError


def bitsandbytes(setting: str) -> Any:
    """Imports the library, which only `setting` needs."""
    try:
        return importlib.import_module("bitsandbytes")
    except ImportError as error:
        raise MemOptError(f"{setting} needs bitsandbytes ({error}). Run `pip install bitsandbytes`.") from error
