"""Tells where a checkpoint lies, and whether a plugin reads and writes it."""

import os
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_memopt._compat.lightning import Trainer, package_of


def local_path(url: Any) -> Path | None:
    if os.fspath(url).startswith(("http://", "https://")):  # fsspec would need aiohttp only to say so
        return None
    filesystem, path = fsspec.url_to_fs(os.fspath(url))
    return Path(path) if isinstance(filesystem, LocalFileSystem) else None


def has_default_io(trainer: Trainer) -> bool:
    return type(trainer.strategy.checkpoint_io) is package_of(trainer).plugins.TorchCheckpointIO
