"""Verifies a checkpoint on all ranks together, so that none reads more than its share and all hear of damage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.checkpoint import checksums, paths, verification
from lightning_memopt.checkpoint.checksums import Checksum, Piece
from lightning_memopt.checkpoint.paths import as_path, is_web_address
from lightning_memopt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    StorageError,
    UnknownCheckpointError,
    UntrustedCheckpointError,
)
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.trainer.callbacks import folders_of


def ahead(wanted: Iterable[Checksum], ranks: Ranks) -> None:
    """The ranks that see the same files share the reading. On a disk, the load that follows finds them cached."""
    wanted = list(dict.fromkeys(wanted))
    seen = ranks.gather(_identities({checksum.path for checksum in wanted}))
    peers = [rank for rank, identities in enumerate(seen) if identities == seen[ranks.rank]]
    with ranks.failing_together():
        checksums.verify(checksums.share_of(wanted, peers.index(ranks.rank), len(peers)))
    for checksum in wanted:
        checksum.accept()


@contextmanager
def as_read(trainer: Trainer, ranks: Ranks) -> Iterator[None]:
    """Verifies on leaving what was read within. The CRC-32s of the ranks' pieces add up to that of their tensor."""
    with checksums.noting_pieces() as own:
        yield
    pieces: dict[Any, set[Piece]] = defaultdict(set)
    readers: dict[Any, list[int]] = defaultdict(list)
    for rank, theirs in enumerate(ranks.gather({_place(checksum): read for checksum, read in own.items()})):
        for place, read in theirs.items():
            pieces[place] |= read
            readers[place].append(rank)
    with naming_a_whole_one(trainer.ckpt_path, trainer, ranks), ranks.failing_together():
        for checksum in own:
            if readers[_place(checksum)][0] == ranks.rank:
                checksum.verify_pieces(pieces[_place(checksum)])


def _place(checksum: Checksum) -> tuple[str, int, int]:
    return str(checksum.path), checksum.start, checksum.stop


def for_plugin(url: Any, ranks: Ranks) -> None:
    """Verifies what a CheckpointIO is about to load, if it is a `torch.save` archive. The plugin may read others."""
    wanted: Iterable[Checksum] = ()
    with ranks.failing_together():
        if not is_web_address(url):
            try:
                wanted = verification.checksums_of_file(as_path(url))
            except DamagedCheckpointError:
                raise
            except (CheckpointError, ValueError):
                pass
    ahead(wanted, ranks)


@contextmanager
def naming_a_whole_one(url: Any, trainer: Trainer, ranks: Ranks) -> Iterator[None]:
    """Adds the newest whole checkpoint to the error about one that cannot be read. All ranks must fail together."""
    try:
        yield
    except (MissingCheckpointError, StorageError, UnknownCheckpointError, UntrustedCheckpointError):
        raise
    except CheckpointError as error:
        advice = None
        if ranks.rank == 0 and url and not is_web_address(url):
            with suppress(OSError, StorageError):
                path, places = as_path(url), folders_of(trainer, *trainer.checkpoint_callbacks)
                is_this_runs = path.parent.resolve() in [place.resolve() for place in places]
                advice = verification.advice_for(path, places if is_this_runs else ())
        if advice := ranks.gather(advice)[0]:
            error.args = (f"{str(error).removesuffix('.')}. {advice}",)
        raise


def _identities(files: Iterable[Path]) -> list[Any]:
    """Equal for ranks that share a folder, and different for a node that has its own copy."""
    found = []
    for file in sorted(files):
        with suppress(OSError):  # reading it says why
            found.append((str(file), paths.identity(file)[1:]))
    return found
