"""Tells where a checkpoint lies, and whether a plugin reads and writes it."""

import os
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_memopt._compat.lightning import Trainer, checkpoint_folder, package_of


def local_path(url: Any) -> Path | None:
    if os.fspath(url).startswith(("http://", "https://")):  # fsspec would need aiohttp only to say so
        return None
    filesystem, path = fsspec.url_to_fs(os.fspath(url))
    return Path(path) if isinstance(filesystem, LocalFileSystem) else None


def folders_of(trainer: Trainer, *callbacks: Any) -> list[Path]:
    """Returns where these callbacks save on this machine: `dirpath`, and the folders that `filename` makes in it."""
    found = []
    for callback in callbacks:
        is_model_checkpoint = isinstance(callback, package_of(trainer).callbacks.ModelCheckpoint)
        if is_model_checkpoint and (top := local_path(checkpoint_folder(callback, trainer))):
            depth = (callback.filename or "").count("/")
            found += [top, *(inner for level in range(1, depth + 1) for inner in top.glob("[!.]*/" * level))]
    return list(dict.fromkeys(found))


def has_default_io(trainer: Trainer) -> bool:
    return type(trainer.strategy.checkpoint_io) is package_of(trainer).plugins.TorchCheckpointIO
