"""Proves a checkpoint whole before a run takes anything from it."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.checkpoint import checksums, verification
from lightning_memopt.checkpoint.checksums import Checksum
from lightning_memopt.checkpoint.files import RemoteFile
from lightning_memopt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    UntrustedCheckpointError,
)
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.trainer.saving import folders_of, local_path


def verify_together(wanted: Iterable[Checksum], ranks: Ranks) -> None:
    """The ranks that see the same files share the reading, and damage is raised on all ranks."""
    wanted = list(dict.fromkeys(wanted))
    seen = ranks.gather(_identity({checksum.path for checksum in wanted}))
    peers = [rank for rank, identity in enumerate(seen) if identity == seen[ranks.rank]]
    with ranks.failing_together():
        checksums.verify(checksums.share_of(wanted, peers.index(ranks.rank), len(peers)))
    for checksum in wanted:
        checksum.accept()


def verify_for_plugin(url: Any, ranks: Ranks) -> None:
    """Verifies what a CheckpointIO is about to load, if it is a `torch.save` archive. The plugin may read others."""
    wanted: Iterable[Checksum] = ()
    with ranks.failing_together():
        if not os.fspath(url).startswith(("http://", "https://")):
            try:
                wanted = verification.checksums_of_file(local_path(url) or cast(Path, RemoteFile(os.fspath(url))))
            except DamagedCheckpointError:
                raise
            except (CheckpointError, ImportError, ValueError):
                pass
    verify_together(wanted, ranks)


@contextmanager
def naming_a_whole_one(url: Any, trainer: Trainer, ranks: Ranks) -> Iterator[None]:
    """Adds the newest whole checkpoint to the error about one that cannot be read. All ranks must fail together."""
    try:
        yield
    except (MissingCheckpointError, UntrustedCheckpointError):
        raise
    except CheckpointError as error:
        advice = None
        if ranks.rank == 0 and (path := local_path(url)):
            with suppress(OSError):
                places = folders_of(trainer, *trainer.checkpoint_callbacks)
                is_this_runs = path.parent.resolve() in map(Path.resolve, places)
                advice = verification.advice_for(path, places if is_this_runs else ())
        if advice := ranks.gather(advice)[0]:
            error.args = (f"{str(error).removesuffix('.')}. {advice}",)
        raise


def _identity(files: Iterable[Any]) -> str:
    """Equal for ranks that share a folder, and different for a node that has its own copy."""
    described = []
    for file in sorted(files):
        with suppress(OSError):  # reading it says why
            status = file.stat()
            described.append((str(file), status.st_ino, status.st_size, status.st_ctime_ns))
    return hashlib.sha256(repr(described).encode()).hexdigest()
