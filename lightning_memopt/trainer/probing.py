"""Finds out before the first step whether the checkpoints can be written."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write, partial_path
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.errors import CheckpointError, listed


def require_writable(folder: Any, rank: int, gather: Callable[[Any], list[Any]], *, by_all: bool) -> None:
    """Every rank must call it, and raises alike. It leaves nothing behind, and makes no folder on a disk."""
    name = failure = None
    if rank == 0:
        name = str(partial_path(_nearest(as_path(folder)) / "probe"))
        failure = _failure_to_write(as_path(name))
    name, failure = gather((name, failure))[0]
    probe = as_path(name)
    try:
        if failure:
            raise CheckpointError(f"Checkpoints cannot be written to {folder}: {failure}")
        if by_all:
            failures = gather(rank and _failure_to_share(probe))
            if failing := [str(number) for number, failure in enumerate(failures) if failure]:
                raise CheckpointError(
                    f"Rank {listed(failing)} cannot write shards to {folder}: {failures[int(failing[0])]}"
                )
    finally:
        if rank == 0:
            folders.discard(probe)


def _nearest(folder: Path) -> Path:
    """Returns the folder, or on a disk the one in which it would be made."""
    return next(filter(os.path.lexists, (folder, *folder.absolute().parents))) if is_local(folder) else folder


def _failure_to_write(probe: Path) -> str | None:
    try:
        if is_local(probe):
            probe.write_bytes(b"probe")
        else:
            with atomic_write(probe) as file:
                file.write(b"probe")
    except OSError as error:
        return error.strerror or str(error)
    return None


def _failure_to_share(probe: Path) -> str | None:
    try:
        if is_local(probe):
            with suppress(OSError):  # makes a network file system look again
                next(probe.parent.iterdir(), None)
        if not probe.exists():
            return "it does not see the files of rank 0. Sharded checkpoints need a bucket, or a folder that all share."
    except OSError as error:
        return error.strerror or str(error)
    failure = _failure_to_write(own := partial_path(probe.with_name("probe")))
    folders.discard(own)
    return failure
