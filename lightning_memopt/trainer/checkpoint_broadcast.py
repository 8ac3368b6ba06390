"""Gives all ranks the same checkpoint, also on nodes that share no folder with the one that wrote it."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_memopt._compat.lightning import CHECKPOINT_BROADCAST, Trainer, choosing_checkpoint, obstacle_to
from lightning_memopt.checkpoint import detection
from lightning_memopt.checkpoint.paths import as_path, is_local, is_web_address
from lightning_memopt.errors import CheckpointError, Notices, listed
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.waiting import waiting

_CHUNK = 1 << 24  # bytes in one broadcast
_TAIL = 1 << 20  # a `torch.save` archive ends with the checksums of its entries


@dataclass(frozen=True)
class _Copy:
    """Describes the checkpoint that one rank sees. Copies of one checkpoint compare equal."""

    path: Path = field(compare=False)
    written: float = field(compare=False)
    size: int | None = None  # None for a folder, whose readers check that its files belong together
    digest: str = ""


def same_checkpoint(trainer: Trainer, ranks: Ranks, scratch: Path, notices: Notices) -> AbstractContextManager[None]:
    """Returns a context for one run of the Trainer, within which all ranks load the same checkpoint."""
    if ranks.size == 1:
        return nullcontext()
    if obstacle := obstacle_to(CHECKPOINT_BROADCAST, trainer):
        notices.say(obstacle, f"{obstacle}. Every node must see `ckpt_path`.")
        return nullcontext()
    return choosing_checkpoint(trainer, lambda url: _agreed(url, trainer, ranks, scratch, notices))


@contextmanager
def _agreed(url: Any, trainer: Trainer, ranks: Ranks, scratch: Path, notices: Notices) -> Iterator[Any]:
    """Yields what this rank is to load in place of `url`, which may be None or absent here and not elsewhere."""
    own = _look_at(url)
    copies = ranks.gather(own)
    if len(set(copies)) == 1:
        yield url
        return
    # Not always that of rank 0: an elastic restart can number the nodes anew.
    source = max((rank for rank, copy in enumerate(copies) if copy), key=lambda rank: copies[rank].written)
    newest: _Copy = copies[source]
    if len(set(copies) - {None}) > 1:
        notices.say(
            "copies", f"The ranks see different checkpoints. All take the newest, rank {source}'s {newest.path}."
        )
    if own != newest:
        url = str(newest.path) if _look_at(newest.path) == newest else None
    nodes = ranks.gather(None if url else trainer.node_rank)
    lacking = [rank for rank, node in enumerate(nodes) if node is not None]
    if lacking and newest.size is None:
        raise CheckpointError(
            f"Rank {source} has the folder {newest.path}, and rank {listed(map(str, lacking))} cannot see it. Put it "
            "where all ranks can, or make it one file with `memopt aggregate`: a file is sent to nodes that lack it."
        )
    with ExitStack() as stack:
        if lacking:
            receiver = None if url else nodes.index(trainer.node_rank)  # one for each node
            destination = None
            with ranks.failing_together():
                if ranks.rank == receiver:
                    destination = stack.enter_context(_room_for(newest, scratch))
            with waiting(None if ranks.rank else f"{newest.path} to reach the nodes that lack it"):
                _send(newest, source, destination, ranks, trainer.strategy.root_device)
            received = ranks.gather(destination)
            url = url if receiver is None else str(received[receiver])
        yield url


def _look_at(url: Any) -> _Copy | None:
    if not url or is_web_address(url):
        return None
    try:
        if not is_local(path := as_path(url)):  # all ranks see the same store, and loading says why not
            return _Copy(path, math.inf, digest=str(path))
        _, location = detection.locate(path)
        status = location.stat()
        if location.is_dir():
            return _Copy(path, status.st_mtime)
        with location.open("rb") as file:
            file.seek(max(0, status.st_size - _TAIL))
            return _Copy(location, status.st_mtime, status.st_size, hashlib.sha256(file.read()).hexdigest())
    except Exception:  # if no rank can read it, loading says why
        return None


@contextmanager
def _room_for(copy: _Copy, scratch: Path) -> Iterator[Path]:
    scratch.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(scratch).free < (copy.size or 0):
        raise CheckpointError(f"{scratch} has no room for a copy of {copy.path}, which is {copy.size:,} bytes.")
    # On a network file system, a file that is still mapped keeps its folder from being removed.
    with tempfile.TemporaryDirectory(prefix=".received-", dir=scratch, ignore_cleanup_errors=True) as folder:
        yield Path(folder, copy.path.name).absolute()


def _send(copy: _Copy, source: int, destination: Path | None, ranks: Ranks, device: torch.device) -> None:
    assert copy.size is not None
    with ExitStack() as stack:
        reader = stack.enter_context(copy.path.open("rb")) if ranks.rank == source else None
        writer = stack.enter_context(destination.open("wb")) if destination else None
        for start in range(0, copy.size, _CHUNK):
            chunk = torch.empty(min(_CHUNK, copy.size - start), dtype=torch.uint8, device="cpu")
            if reader:
                reader.readinto(chunk.numpy().data)
            chunk = chunk.to(device)
            dist.broadcast(chunk, source)
            if writer:
                writer.write(chunk.cpu().numpy().data)
