"""Files that are either whole or absent.

What is not whole has a hidden name that says which process writes it. A lock could not tell that: on a network file
system it may succeed and yet hold only on one node.
"""

import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_memopt.checkpoint import buckets
from lightning_memopt.checkpoint.paths import is_local

_PARTIAL = re.compile(
    r"\.(?P<name>.+)\.(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d+-\d+)-\w+|[0-9a-f]{32}|staged)\.partial"
)
_SECONDS_UNTIL_ABANDONED = 2 * 3600  # without a write, by a process that cannot be asked


def partial_path(path: Path) -> Path:
    """Returns a new hidden name beside `path`, which is this process's for as long as it lives."""
    writer = f"{_machine()}-{_process(os.getpid()) or '0-0'}"
    return path.with_name(f".{path.name}.{writer}-{uuid.uuid4().hex[:6]}.partial")


def partial_paths(folder: Path, name: str | None = None) -> list[Path]:
    """Returns all of them, or those that are to become `name`."""
    matches = {path: _PARTIAL.fullmatch(path.name) for path in folder.glob(".*")}
    return [path for path, match in matches.items() if match and name in (None, match["name"])]


def final_path(partial: Path) -> Path:
    match = _PARTIAL.fullmatch(partial.name)
    assert match
    return partial.with_name(match["name"])


def is_abandoned(partial: Path) -> bool:
    """Returns whether its writer has ended, or runs elsewhere and has long been silent."""
    match = _PARTIAL.fullmatch(partial.name)
    assert match
    if match["machine"] == _machine() and (pid := int(match["process"].partition("-")[0])):
        return _process(pid) != match["process"]
    try:
        if is_local(partial):
            inside = partial.rglob("*") if partial.is_dir() and not partial.is_symlink() else ()
            changed = max(each.lstat().st_ctime for each in (partial, *inside))  # a rename counts too
        else:
            written = (*buckets.files_in(partial), *buckets.files_in(final_path(partial)))
            changed = max((each.stat().st_mtime for each in written), default=time.time())
    except OSError:  # it is changing right now
        return False
    return time.time() > changed + _SECONDS_UNTIL_ABANDONED


def _machine() -> str:
    """Is the same for processes that can see each other, and so differs between containers and users."""
    with suppress(OSError):
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()
        return f"{zlib.crc32(f'{boot} {namespace} {os.getuid()}'.encode()):08x}"
    return uuid.uuid4().hex[:8]


def _process(pid: int) -> str | None:
    """Names a live process by its number and its time of start, since numbers are used again."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else f"{pid}-{int(fields[18])}"
    return None


def atomic_write(path: Path, *, durable: bool = True) -> AbstractContextManager[BinaryIO]:
    """Yields a file that takes the place of `path` on success. In a bucket it cannot seek.

    `durable` also makes the result survive a power cut.
    """
    if buckets.is_object_store(path):
        return buckets.uploading(path)
    return _renamed_on_disk(path, durable) if is_local(path) else _renamed_remotely(path)


def atomic_copy(source: Path, destination: Path) -> None:
    if buckets.is_object_store(source):
        buckets.copy(source, destination)
        return
    with source.open("rb") as original, atomic_write(destination) as copy:
        shutil.copyfileobj(original, copy)


def duplicate(source: Path, destination: Path) -> None:
    """Gives a file a second name, or else copies it."""
    staged = partial_path(destination)
    try:
        os.link(source, staged)
    except (OSError, TypeError):  # buckets have no links, mounted or not
        atomic_copy(source, destination)
    else:
        staged.replace(destination)
        staged.unlink(missing_ok=True)  # a rename does nothing if both names are of one file
        sync_folder(destination.parent)


@contextmanager
def _renamed_remotely(path: Path) -> Iterator[BinaryIO]:
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
        buckets.rename(partial, path)
    finally:
        buckets.unlink(partial)


@contextmanager
def _renamed_on_disk(path: Path, durable: bool) -> Iterator[BinaryIO]:
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
