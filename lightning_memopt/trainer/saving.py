"""Writes Lightning's checkpoint dict: as one file from rank 0, or as a folder of every rank's shard."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_memopt._atomic import partial_path
from lightning_memopt._compat import lightning
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.formats import deepspeed_writer
from lightning_memopt.errors import CheckpointError
from lightning_memopt.parallel.ranks import Ranks


def local_path(url: Any) -> Path | None:
    if os.fspath(url).startswith(("http://", "https://")):  # fsspec would need aiohttp only to say so
        return None
    filesystem, path = fsspec.url_to_fs(os.fspath(url))
    return Path(path) if isinstance(filesystem, LocalFileSystem) else None


def folders_of(callback: Any, trainer: lightning.Trainer) -> list[Path]:
    """Returns where a ModelCheckpoint saves on this machine: `dirpath`, and the folders that `filename` makes in it."""
    if (top := local_path(lightning.checkpoint_folder(callback, trainer))) is None:
        return []
    depth = (callback.filename or "").count("/")
    return [top, *(inner for level in range(1, depth + 1) for inner in top.glob("[!.]*/" * level))]


@contextmanager
def writing(destination: Any, ranks: Ranks) -> Iterator[None]:
    """A failure on any rank is raised on all."""
    with ranks.failing_together():
        try:
            yield
        except (OSError, CheckpointError) as error:
            raise CheckpointError(f"{destination} could not be written by rank {ranks.rank}: {error}") from error


def write_shards(
    checkpoint: dict[str, Any], url: Any, ranks: Ranks, shard_for: Callable[[str], deepspeed_writer.RankShard]
) -> None:
    """The folder appears, or replaces the one of that name, only once every rank's files are on the disk."""
    if (destination := local_path(url)) is None:
        raise CheckpointError(f"Sharded checkpoints need a mounted folder, not {url}. Set sharded_checkpoints=False.")
    if ranks.rank == 0:
        folders.remove_partial(destination)
    token = ranks.gather(uuid.uuid4().hex)[0]
    staged = partial_path(destination, token)
    shard = shard_for(token)
    try:
        with writing(destination, ranks):
            sizes = deepspeed_writer.write_rank(staged / folders.TAG, checkpoint, shard)
        every_file = {name: size for own in ranks.gather(sizes) for name, size in own.items()}
        with writing(destination, ranks):
            if ranks.rank == 0:
                deepspeed_writer.write_manifest(staged / folders.TAG, shard, every_file)
                folders.publish(staged, destination)
    finally:
        if ranks.rank == 0:
            folders.remove_partial(destination)
