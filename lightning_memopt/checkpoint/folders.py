"""Checkpoints that are folders: publishing them atomically, finding those that wait for a merge, and tidying up.

A sharded save fills a new inner folder, and its last write is `latest`, which names that. Meanwhile a partial name
beside the outer folder says who is at work. On a disk the inner folder is filled under that name, and then moved in.
A bucket cannot rename, so there the inner folder is filled in place, and the partial name is an empty object.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_memopt.checkpoint import buckets
from lightning_memopt.checkpoint.atomic import (
    atomic_copy,
    atomic_write,
    final_path,
    is_abandoned,
    partial_path,
    partial_paths,
    sync_folder,
)
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.errors import CheckpointError

LATEST = "latest"
TAG = "checkpoint"  # what Lightning's DeepSpeedStrategy calls the inner folder

_SHARDS = ".shards"
_TAGS = re.compile(rf"{TAG}(-next|-[0-9a-f]{{8}})?")


@dataclass(frozen=True)
class Draft:
    """Holds strings, as it goes to every rank and a bucket's path has a client in it."""

    partial: str
    inner: str  # the folder to fill


def begin(destination: Path, *, is_hidden: bool = False) -> Draft:
    """Whatever follows, `finish` must. A folder that `is_hidden` is not for publishing."""
    remove_abandoned(destination.parent)
    partial = partial_path(destination)
    if is_local(destination):
        partial.mkdir(parents=True)
    if is_local(destination) or is_hidden:
        return Draft(str(partial), str(partial / TAG))
    found = _require_ours(destination)
    _write(partial, "")
    is_alone = not found and len(partial_paths(destination.parent, destination.name)) == 1
    return Draft(str(partial), str(destination / (TAG if is_alone else f"{TAG}-{uuid.uuid4().hex[:8]}")))


def publish(inner: Path, destination: Path) -> Path:
    """Returns where `inner` is now.

    No rename replaces a folder. So an existing checkpoint gains a second inner folder, and then `latest` moves.
    """
    if is_local(destination) and (destination.is_symlink() or not _require_ours(destination)):
        _write(inner.with_name(LATEST), TAG)
        if destination.is_file() or destination.is_symlink():
            destination.unlink()
        inner.parent.rename(destination)
        sync_folder(destination.parent)
        return destination / TAG
    previous = _named(destination)
    if is_local(destination):
        moved = destination / (f"{TAG}-next" if previous == TAG else TAG)
        remove(moved)  # left by a save that was killed
        inner = inner.rename(moved)
    _write(destination / LATEST, inner.name)
    if buckets.is_object_store(destination):  # an ordinary file can have the same name, and would hide the folder
        buckets.unlink(destination)
    if previous and previous != inner.name and _TAGS.fullmatch(previous):
        remove(destination / previous)
    return inner


def finish(partial: Path, inner: Path) -> None:
    """Removes what `begin` has made, but for what is published. What cannot go now goes once it is abandoned."""
    with suppress(OSError):
        if not is_local(inner) and _named(inner.parent) != inner.name:
            buckets.remove_tree(inner)
        discard(partial)


def is_unfinished(path: Path) -> bool:
    """Tells whether it is a folder in a bucket whose last write has not come, or whose removal has begun."""
    names = [] if is_local(path) else [each.name for each in path.glob("*")]
    return bool(names) and all(map(_TAGS.fullmatch, names)) and not path.is_file()


def is_taken(path: Path) -> bool:
    return path.exists() and not is_unfinished(path)


def _entries(folder: Path) -> list[Path]:
    return list(folder.glob("*"))


def _require_ours(destination: Path) -> list[Path]:
    found = _entries(destination)
    is_draft = not is_local(destination) and all(_TAGS.fullmatch(each.name) for each in found)
    if found and destination / LATEST not in found and not is_draft:
        raise CheckpointError("it is a folder that holds something else than a sharded checkpoint.")
    return found


def _named(outer: Path) -> str | None:
    try:
        return (outer / LATEST).read_bytes().decode(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def require_replaceable(destination: Path, marker: str, source: Path, *, force: bool) -> None:
    """Even `force` replaces only a folder of the kind being written, which has the file `marker`."""
    is_there = destination.exists() or destination.is_symlink()
    if not is_there or (destination.is_dir() and not _entries(destination)):
        return
    is_whole = (destination / marker).is_file()
    if not (is_whole or is_local(destination)) and partial_paths(destination.parent, destination.name):
        return  # the half that a killed `atomic_folder` has left
    if not force:
        raise CheckpointError(f"{destination} exists. Pass --force, or force=True, to replace it.")
    if not is_whole:
        raise CheckpointError(f"{destination} has no {marker}, so it is something else and is not replaced.")
    if f"{source.resolve()}/".startswith(f"{destination.resolve()}/"):
        raise CheckpointError(f"{destination} holds the source, so it is not replaced.")


@contextmanager
def atomic_folder(destination: Path, marker: str) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `destination` on success.

    In a bucket that is a copy, during which `destination` lacks the file `marker` that makes it what it is.
    """
    destination = destination.resolve()
    staged, previous = partial_path(destination), partial_path(destination)
    try:
        with naming_failures(destination):
            remove_abandoned(destination.parent)
            if is_local(staged):
                staged.mkdir(parents=True)
            yield staged
            if is_local(staged):
                if destination.exists():
                    destination.rename(previous)
                staged.rename(destination)
                sync_folder(destination.parent)
                discard(previous)
            else:
                buckets.unlink(destination / marker)
                buckets.remove_tree(destination)
                _copy_tree(staged, destination, marker)
    finally:
        discard(staged)


@contextmanager
def naming_failures(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{destination} could not be written: {error}") from error


def remove(path: Path) -> None:
    """A folder first leaves its name, or in a bucket loses `latest`, so that half is never taken for a checkpoint."""
    if is_local(path) and path.is_dir() and not path.is_symlink():
        with suppress(FileNotFoundError):  # another job in this folder was faster
            shutil.rmtree(path.rename(partial_path(path)))
    elif is_local(path):
        path.unlink(missing_ok=True)
    elif path / LATEST in _entries(path):
        _write(partial := partial_path(path), "")
        buckets.unlink(path / LATEST)
        buckets.remove_tree(path)
        buckets.unlink(partial)
    else:
        buckets.remove_tree(path)


def link(target: Path, name: Path) -> None:
    """Where a file system has no links, a file is copied, as ModelCheckpoint does."""
    if target == name:
        return
    name.parent.mkdir(parents=True, exist_ok=True)
    try:
        (staged := partial_path(name)).symlink_to(os.path.relpath(target, name.parent))
    except OSError:
        atomic_copy(target, name)
        return
    if name.is_dir() and not name.is_symlink():
        remove(name)
    staged.replace(name)


def move(source: Path, destination: Path) -> None:
    if source == destination:
        return
    remove(destination)
    if is_local(source):
        source.rename(destination)
        sync_folder(destination.parent)
    else:
        _copy_tree(source, destination, LATEST)
        remove(source)


def _copy_tree(source: Path, destination: Path, last: str) -> None:
    for file in sorted(buckets.files_in(source), key=lambda file: file == source / last):
        atomic_copy(file, destination.joinpath(*file.parts[len(source.parts) :]))


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed jobs, and none of a job that still runs."""
    partials = partial_paths(folder)
    abandoned = list(filter(is_abandoned, partials))
    at_work = {final_path(path) for path in partials if path not in abandoned}
    for path in abandoned:
        if not is_local(path):
            if (outer := final_path(path)) in at_work:
                continue
            if path.is_file():  # else it is from `atomic_folder`
                _remove_unnamed(outer)
        discard(path)


def remove_leftovers(folder: Path) -> None:
    """Removes what killed saves, merges and removals have left in `folder`."""
    remove_abandoned(folder)
    if not is_local(folder):
        buckets.abort_stale_uploads(folder)
        return
    for outer in (pointer.parent for pointer in folder.glob(f"*/{LATEST}")):
        with suppress(OSError):
            # A `publish` that is under way has such a folder too, and its partial name beside `outer`.
            named = _named(outer) or ""
            if _TAGS.fullmatch(named) and (outer / named).is_dir() and not partial_paths(folder, outer.name):
                _remove_unnamed(outer)
                remove_abandoned(outer)


def _remove_unnamed(outer: Path) -> None:
    """A kill can leave one of our inner folders that `latest` does not name."""
    found = _entries(outer)
    is_ours = outer / LATEST in found or all(_TAGS.fullmatch(each.name) for each in found)
    named = _named(outer) if outer / LATEST in found else None
    for inner in found:
        if is_ours and _TAGS.fullmatch(inner.name) and inner.name != named:
            remove(inner)


def discard(path: Path) -> None:
    with suppress(OSError):
        if not is_local(path):
            buckets.remove_tree(path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def shards_for(destination: Path, step: int) -> Path:
    """Where finished shards wait to become the file `destination`."""
    return destination.with_name(f"{destination.name}.{step}{_SHARDS}")


def waiting_shards(*places: Path) -> list[tuple[Path, Path]]:
    """Each set of shards in these folders with the file that it is to become, oldest first."""
    steps = {path: Path(path.stem).suffix[1:] for place in places for path in _entries(place) if path.suffix == _SHARDS}
    times = {path: _time_of(path) for path, step in steps.items() if step.isdigit()}
    found = sorted((path for path in times if times[path]), key=lambda path: (times[path], int(steps[path])))
    return [(path, path.with_name(Path(path.stem).stem)) for path in found]


def _time_of(shards: Path) -> float | None:
    """Returns None for those that are unfinished, or have just been merged."""
    with suppress(FileNotFoundError):
        if is_local(shards):
            return shards.lstat().st_mtime_ns or 1
        status = (shards if shards.is_file() else shards / LATEST).stat()
        return status.st_mtime or status.st_ctime or 1
    return None
