"""Reads all of a checkpoint to prove it whole, and finds a whole one to take the place of a damaged one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_memopt.checkpoint import archive, checksums, detection, folders, naming, torch_reader
from lightning_memopt.checkpoint.checksums import Checksum, Checksums
from lightning_memopt.checkpoint.files import inside, reading, starts_with
from lightning_memopt.checkpoint.formats import dcp, torch_file
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError, MemOptError, StorageError


def verify(path: Path, state: LogicalState) -> None:
    """Reads every tensor of `state`, which was opened from `path`, and whatever else in its files has a checksum."""
    with reading(path):
        if (location := detection.locate(path)[1]).is_dir():
            opened = {checksum.path for checksum in state._checksums}
            with state._checksums.collecting():
                _open_the_rest(location, opened)
        with state._checksums.deferred():
            for tensor in state.tensors():
                for _ in tensor.chunks():  # which also compares replicas
                    pass
        checksums.verify(state._checksums)


def _open_the_rest(folder: Path, opened: set[Path]) -> None:
    """A reader passes over what it has no use for, such as Megatron's random states."""
    if dcp.wrote(folder):
        index = dcp.Index(folder)
        for key, corner in index.places:
            index.load(key, corner)
    for path in folder.rglob("*.pt"):
        if path not in opened and starts_with(inside(folder, str(path.relative_to(folder))), archive.MAGIC):
            torch_reader.open_archive(path)


def checksums_of_file(path: Path) -> Checksums:
    """Returns those of an ordinary file that `torch.load`, which ignores them, is about to read."""
    with (found := naming_tensors_of(path)).collecting():
        torch_reader.open_archive(path)
    return found


def naming_tensors_of(path: Path) -> Checksums:
    """Returns an empty collection, whose errors name the tensors of this ordinary file."""

    def tensors_in(checksum: Checksum) -> list[str]:
        state = None
        with suppress(CheckpointError), reading(path), Checksums().collecting():
            state = torch_file.read(path, Hints())
        return naming.tensors_in(state, checksum)

    found = Checksums()
    found.tensors_in = tensors_in
    return found


def advice_for(damaged: Path, other_folders: Iterable[Path] = ()) -> str:
    """Returns a sentence that names the newest whole checkpoint beside `damaged` or in `other_folders`."""
    places = dict.fromkeys(folder.absolute() for folder in (damaged.parent, *other_folders))
    waiting = {shards: destination for folder in places for shards, destination in folders.waiting_shards(folder)}
    suffix = waiting.get(damaged.absolute(), damaged).suffix or ".ckpt"
    candidates = [*waiting, *(path for folder in places for path in sorted(folder.glob(f"*{suffix}")))]
    if (whole := _newest_whole(candidates)) is None:
        return f"There is no whole checkpoint in {' or '.join(map(str, places))}."
    in_the_way = [str(shards) for shards, destination in waiting.items() if destination == whole]
    first = f"remove {' and '.join(in_the_way)}, and " if in_the_way else ""
    return f"The newest whole checkpoint is {whole}: {first}give it as ckpt_path."


@contextmanager
def _skipping_damage() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (MemOptError, FileNotFoundError):
        pass


def _newest_whole(candidates: Iterable[Path]) -> Path | None:
    """Goes by the step, since a merge or a copy gives an old checkpoint a new time."""
    opened = {}
    for path in candidates:
        with _skipping_damage():
            state = detection.read(path, Hints(), merged=True)
            rank = bool(state.optimizers), state.step or 0, not path.is_symlink(), path.stat().st_mtime_ns
            opened[path] = rank, state
    for path in sorted(opened, key=lambda path: opened[path][0], reverse=True):
        with _skipping_damage():
            checksums.verify(opened[path][1]._checksums)
            return path
    return None
