"""Finishes the merges of a run that was killed, and brings its `last` up to date."""

import itertools
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_memopt._compat.lightning import ModelCheckpointBase
from lightning_memopt.callbacks.merging import Merger
from lightning_memopt.checkpoint import checksums, detection, folders
from lightning_memopt.checkpoint.files import FileRange, reading
from lightning_memopt.checkpoint.formats.lightning import NewerFormatError
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.verification import checksums_of_file
from lightning_memopt.errors import CheckpointError, MemOptWarning, MissingCheckpointError, StorageError


def recover(callback: ModelCheckpointBase, merger: Merger, places: Sequence[Path], ckpt_path: Any) -> str | None:
    """Returns the path of `last` if that is, or is about to be, the checkpoint that this run has resumed from."""
    for folder in places:
        folders.remove_leftovers(folder)
    resumed = as_path(ckpt_path).resolve() if ckpt_path else None
    waiting = [pair for pair in folders.waiting_shards(*places) if _is_whole_or_set_aside(pair[0])]
    last = _last_for(callback, *waiting[-1]) if waiting and callback.save_last else None
    for pair in waiting:
        merger.merge(*pair, last if pair == waiting[-1] else None, as_link=callback.save_last == "link")
    if last:
        return str(last) if resumed in [path.resolve() for path in (*waiting[-1], last)] else None
    if resumed and callback.save_last == "link" and (link := _free_last(callback, resumed)).is_symlink():
        return str(link)
    return None


def _is_whole_or_set_aside(shards: Path) -> bool:
    """Damaged shards would fail their merge, and with it every later run in this folder.

    A read that fails proves no damage. Such shards go to the merge, which reads them again and keeps them if it fails.
    """
    try:
        with reading(shards):
            checksums.verify(checksums_of_file(shards) if shards.is_file() else _read(shards)._checksums)
    except CheckpointError as error:
        if not folders.is_taken(shards):  # their own job is alive, and has merged them
            return False
        if not _is_damage(error):
            return True
        folders.move(shards, aside := shards.with_name(f"{shards.name}.damaged"))
        warnings.warn(f"{error} These shards are not merged, and are now {aside}.", MemOptWarning, stacklevel=2)
        return False
    return True


def _is_damage(error: BaseException | None) -> bool:
    """Tells whether the error is about what the files hold, or about one that is missing and stays so."""
    while error:
        if isinstance(error, FileNotFoundError) and error.filename:
            return not as_path(error.filename).exists()
        if isinstance(error, OSError | StorageError | NewerFormatError):
            return False
        error = error.__cause__
    return True


def _read(shards: Path) -> LogicalState:
    return detection.read(shards, Hints(), keeps_objects=True)


def _last_for(callback: ModelCheckpointBase, shards: Path, destination: Path) -> Path:
    """Returns the `last` of the run that wrote `shards`, which need not be the only one in the folder."""
    if destination.name.startswith(callback.CHECKPOINT_NAME_LAST):
        return destination
    with suppress(MissingCheckpointError, KeyError):
        saved = _read(shards).trainer["callbacks"][callback.state_key]["last_model_path"]
        if (name := Path(str(saved)).name).endswith(callback.FILE_EXTENSION):
            return as_path(callback.dirpath or "") / name
    return _free_last(callback, destination.resolve())


def _free_last(callback: ModelCheckpointBase, target: Path) -> Path:
    """Returns the first name for `last` that is unused, or is `target` already."""
    versions = itertools.chain([None], itertools.count(callback.STARTING_VERSION))
    names = (
        as_path(callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, version)) for version in versions
    )
    return next(path for path in names if not folders.is_taken(path) or _is_same(path, target))


def _is_same(path: Path, target: Path) -> bool:
    """A kill can also come between copying a checkpoint to `last` and removing its shards."""
    if path.is_symlink():
        return path.resolve() == target
    if not (path.is_file() and target.is_file()) or path.stat().st_size != target.stat().st_size:
        return False
    with suppress(CheckpointError):
        return _crcs(path) == _crcs(target)
    return False


def _crcs(file: Path) -> list[int]:
    with reading(file):
        return [entry.CRC for entry in zipfile.ZipFile(FileRange(file)).infolist()]
