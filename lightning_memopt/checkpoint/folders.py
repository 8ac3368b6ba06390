"""Checkpoints that are folders: publishing them atomically, finding those that wait for a merge, and tidying up."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_memopt.checkpoint.atomic import atomic_write, is_abandoned, partial_path, partial_paths, sync_folder
from lightning_memopt.errors import CheckpointError

LATEST = "latest"
TAG = "checkpoint"  # what Lightning's DeepSpeedStrategy calls the inner folder

_SHARDS = ".shards"
_TAGS = {TAG, f"{TAG}-next"}


def local_path(url: Any) -> Path | None:
    if os.fspath(url).startswith(("http://", "https://")):  # fsspec would need aiohttp only to say so
        return None
    filesystem, path = fsspec.url_to_fs(os.fspath(url))
    return Path(path) if isinstance(filesystem, LocalFileSystem) else None


def publish(staged: Path, destination: Path) -> None:
    """Moves `staged`, an outer folder with its files under `TAG`, to `destination`.

    No rename replaces a folder. So an existing checkpoint gains a second inner folder, and then its `latest` moves.
    """
    if destination.is_dir() and not destination.is_symlink() and any(destination.iterdir()):
        if not (destination / LATEST).is_file():
            raise CheckpointError("it is a folder that holds something else than a sharded checkpoint.")
        previous = (destination / LATEST).read_text().strip()
        tag = f"{TAG}-next" if previous == TAG else TAG
        remove(destination / tag)  # left by a save that was killed
        (staged / TAG).rename(destination / tag)
        _point_to(destination, tag)
        for old in _TAGS - {tag}:
            remove(destination / old)
        return
    _point_to(staged, TAG)
    if destination.is_file() or destination.is_symlink():
        destination.unlink()
    staged.rename(destination)
    sync_folder(destination.parent)


def require_replaceable(destination: Path, marker: str, source: Path, *, force: bool) -> None:
    """Even `force` replaces only a folder of the kind being written, which has the file `marker`."""
    if not os.path.lexists(destination) or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not force:
        raise CheckpointError(f"{destination} exists. Pass --force, or force=True, to replace it.")
    if not (destination / marker).is_file():
        raise CheckpointError(f"{destination} has no {marker}, so it is something else and is not replaced.")
    if source.resolve().is_relative_to(destination.resolve()):
        raise CheckpointError(f"{destination} holds the source, so it is not replaced.")


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `destination` on success."""
    destination = destination.resolve()
    staged, previous = partial_path(destination), partial_path(destination)
    try:
        remove_abandoned(destination.parent)
        staged.mkdir(parents=True)
        yield staged
        if destination.exists():
            destination.rename(previous)
        staged.rename(destination)
        sync_folder(destination.parent)
        shutil.rmtree(previous, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"{destination} could not be written: {error}") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def remove(path: Path) -> None:
    """A folder first leaves its name, so that half of it is never taken for a checkpoint."""
    if path.is_dir() and not path.is_symlink():
        with suppress(FileNotFoundError):  # another job in this folder was faster
            shutil.rmtree(path.rename(partial_path(path)))
    else:
        path.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed jobs, and none of a job that still runs."""
    for path in filter(is_abandoned, partial_paths(folder)):
        discard(path)


def remove_leftovers(folder: Path) -> None:
    """Removes what killed saves, merges and removals have left in `folder`."""
    remove_abandoned(folder)
    for pointer in folder.glob(f"*/{LATEST}"):
        with suppress(OSError, UnicodeError):
            _finish_publishing(pointer.parent)


def _finish_publishing(outer: Path) -> None:
    """A kill during `publish` leaves one of our inner folders that `latest` does not name.

    So does a `publish` that is under way, whose staged folder lies beside `outer` until it is done.
    """
    found = [outer / tag for tag in _TAGS if (outer / tag).is_dir()]
    if not partial_paths(outer.parent, outer.name) and (named := outer / (outer / LATEST).read_text().strip()) in found:
        for other in set(found) - {named}:
            remove(other)
        remove_abandoned(outer)


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def shards_for(destination: Path, step: int) -> Path:
    """Where finished shards wait to become the file `destination`."""
    return destination.with_name(f"{destination.name}.{step}{_SHARDS}")


def waiting_shards(*places: Path) -> list[tuple[Path, Path]]:
    """Each set of shards in these folders with the file that it is to become, oldest first."""
    found = [path for place in places for path in place.glob(f"*{_SHARDS}") if Path(path.stem).suffix[1:].isdigit()]
    found.sort(key=lambda path: (path.lstat().st_mtime_ns, int(Path(path.stem).suffix[1:])))
    return [(path, path.with_name(Path(path.stem).stem)) for path in found]


def _point_to(outer: Path, tag: str) -> None:
    with atomic_write(outer / LATEST) as file:
        file.write(tag.encode())
