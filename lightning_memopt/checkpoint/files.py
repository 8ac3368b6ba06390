"""Opens the files of a checkpoint that nobody vouches for."""

import io
import json
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import BadZipFile

import fsspec

from lightning_memopt.errors import CheckpointError, DamagedCheckpointError, MissingCheckpointError, listed

_REMOTE_BLOCK = 1 << 23
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 56
# What parsing raises when a file is not what its name or its first bytes promised.
_MALFORMED: tuple[type[Exception], ...] = (
    ArithmeticError,
    AttributeError,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)


class _Named(CheckpointError):
    """Already says which file it is about."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while making sense of `path` into an error that names it."""
    try:
        yield
    except (_Named, DamagedCheckpointError, MissingCheckpointError):
        raise
    except CheckpointError as error:
        raise _Named(f"{path} cannot be read: {error}") from error
    except OSError as error:
        raise _Named(f"{error.filename or path} cannot be read: {error.strerror or error}") from error
    except _MALFORMED as error:
        raise _Named(f"{path} is truncated or damaged ({type(error).__name__}: {error})") from error


def inside(folder: Path, relative: str) -> Path:
    """A file or folder that the checkpoint names. Neither `..` nor a link may lead out of `folder`."""
    path = folder / relative
    if not path.resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(f"{relative!r} leads outside the checkpoint.")
    return path


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def checked_shape(sizes: Any) -> tuple[int, ...]:
    is_valid = isinstance(sizes, tuple | list) and len(sizes) <= _MAX_DIMENSIONS
    if not is_valid or not all(type(size) is int and size >= 0 for size in sizes):
        raise CheckpointError("it has a shape that is not a list of sizes.")
    if math.prod(size or 1 for size in sizes) > _MAX_ELEMENTS:
        raise CheckpointError(f"it has a shape that no file can hold, {list(sizes)}.")
    return tuple(sizes)


def checked_size(size: Any) -> int:
    """Also for an offset or a stride."""
    return checked_shape([size])[0]


def require_ranks(present: Sequence[int], count: Any, what: str) -> None:
    """Exactly ranks 0 to `count` - 1. `count` may be absurd, so it is never enumerated."""
    if type(count) is not int or count < 1:
        raise CheckpointError(f"it claims to come from {count!r} ranks.")
    known = set(present)
    if extra := sorted(rank for rank in known if not 0 <= rank < count):
        raise CheckpointError(
            f"it was saved by {count} ranks, so the {what} of rank {listed(map(str, extra))} is foreign."
        )
    if len(known) < len(present):
        twice = sorted({rank for rank in present if present.count(rank) > 1})
        raise CheckpointError(f"there is more than one {what} for rank {listed(map(str, twice))}.")
    if len(known) < count:
        absent = [str(rank) for rank in range(min(count, len(known) + 5)) if rank not in known][:5]
        more = " and more" if count - len(known) > len(absent) else ""
        raise CheckpointError(
            f"it was saved by {count} ranks, and the {what} of rank {', '.join(absent)}{more} is missing."
        )


class FileRange(io.RawIOBase):
    """A range of a file, as a file. A read never allocates more than the range has left."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        if not 0 <= start <= start + length <= file.seek(0, io.SEEK_END):
            raise CheckpointError("it is truncated.")
        self._file, self._start, self._stop = file, start, start + length
        file.seek(start)

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._stop - self._file.tell(), 0)
        return self._file.read(left if size is None or size < 0 else min(size, left))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (self._start, self._file.tell(), self._stop)[whence] + offset
        if position < self._start:
            raise OSError("seek before the start")
        return self._file.seek(position) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seekable(self) -> bool:
        return True


@dataclass(frozen=True, order=True)
class RemoteFile:
    """An fsspec URL with as much of `Path` as reading an archive takes."""

    url: str

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str, buffering: int = -1) -> Any:
        filesystem, path = fsspec.url_to_fs(self.url)
        return filesystem.open(path, mode, block_size=_REMOTE_BLOCK)

    def stat(self) -> SimpleNamespace:
        filesystem, path = fsspec.url_to_fs(self.url)
        return SimpleNamespace(st_size=filesystem.size(path), st_ino=0, st_ctime_ns=0)


def starts_with(path: Path, magic: bytes, offset: int = 0) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(offset + len(magic))[offset:] == magic
