"""Files that are either whole or absent."""

import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\..+\.([0-9a-f]{32}|staged)\.partial")


def partial_path(path: Path, token: str | None = None) -> Path:
    """A hidden name beside `path` for something that is not whole."""
    return path.with_name(f".{path.name}.{token or uuid.uuid4().hex}.partial")


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Tells other processes that a partial file or folder in `folder` may be in use. A kill ends the claim."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, exclusive=False):
        yield


def alone_in(folder: Path) -> AbstractContextManager[None]:
    """Keeps writers out of `folder`. Raises `BlockingIOError` if a live process is writing there."""
    return _locked(folder, exclusive=True)


def partial_paths(folder: Path) -> list[Path]:
    return [path for path in folder.glob(".*") if _PARTIAL.fullmatch(path.name)]


@contextmanager
def _locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked loader worker would keep it
            except BlockingIOError:
                raise
            except OSError:  # some network file systems cannot lock a folder
                pass
        yield


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Writes beside `path` and renames on success. `durable` also makes the result survive a power cut."""
    partial = partial_path(path)
    with writing_in(path.parent):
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
