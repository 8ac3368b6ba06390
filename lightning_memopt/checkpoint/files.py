"""Opens the files of a checkpoint that nobody vouches for."""

import errno
import io
import json
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from lightning_memopt.checkpoint.paths import Url
from lightning_memopt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MemOptError,
    MissingCheckpointError,
    StorageError,
    UnknownCheckpointError,
    listed,
    summary,
)

REQUEST_BYTES = 1 << 23  # the most that one request asks of a store

_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 11, 1 << 20  # the first holds either end of a small archive
_ABOUT_THE_CHECKPOINT = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 56
# What a parser raises on bytes or on a structure that it does not expect.
_UNEXPECTED: tuple[type[Exception], ...] = (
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

_fetched: ContextVar[tuple[Path, int, memoryview] | None] = ContextVar("fetched", default=None)


class _Named(CheckpointError):
    """Already says which file it is about."""


class UnexpectedLayout(_Named, UnknownCheckpointError):
    """A file or folder lacks what its reader looks for."""

    path: Path | None = None


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Names `path` if what was read from it turns out to have an entry of an unexpected kind, or to lack one."""
    try:
        yield
    except MemOptError:
        raise
    except _UNEXPECTED as error:
        unexpected = UnexpectedLayout(f"{path} is not laid out as its format should be ({summary(error)}).")
        unexpected.path = path
        raise unexpected from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while making sense of `path` into an error that names it."""
    try:
        with interpreting(path):
            yield
    except (_Named, DamagedCheckpointError, MissingCheckpointError, StorageError):
        raise
    except CheckpointError as error:
        kind = UnexpectedLayout if isinstance(error, UnknownCheckpointError) else _Named
        raise kind(f"{path} cannot be read: {error}") from error
    except OSError as error:
        failure = _Named if error.errno in _ABOUT_THE_CHECKPOINT else StorageError
        raise failure(f"{error.filename or path} cannot be read: {error.strerror or error}") from error


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """As `reading`, for the step from bytes to data. Only there does a parser's failure show damage."""
    with reading(path):
        try:
            yield
        except MemOptError:
            raise
        except _UNEXPECTED as error:
            raise _Named(f"{path} is truncated or damaged ({summary(error)})") from error


def inside(folder: Path, relative: str) -> Path:
    """A file or folder that the checkpoint names. Neither `..` nor a link may lead out of `folder`."""
    is_url = isinstance(folder, Url) and ("://" in relative or relative.startswith("/"))
    if is_url or not (path := folder / relative).resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(f"{relative!r} leads outside the checkpoint.")
    return path.resolve() if isinstance(folder, Url) else path  # a store takes `..` for a name


def read_json(path: Path) -> Any:
    with decoding(path):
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


def read_into(path: Path, offset: int, buffer: memoryview) -> None:
    """Fills `buffer` from byte `offset` on. A store is asked for these bytes and no others."""
    if (held := _fetched.get()) and held[0] == path and 0 <= (at := offset - held[1]) <= len(held[2]) - len(buffer):
        buffer[:] = held[2][at : at + len(buffer)]
        return
    with reading(path):
        if isinstance(path, Url):
            for done in range(0, len(buffer), REQUEST_BYTES):
                part = buffer[done : done + REQUEST_BYTES]
                with path.asking() as filesystem:
                    data = filesystem.cat_file(path.path, start=offset + done, end=offset + done + len(part))
                if len(data) > len(part):
                    raise StorageError(f"{path} cannot be read in parts: its server sends it whole. Download it.")
                if len(data) < len(part):
                    raise DamagedCheckpointError(f"{path} is truncated.")
                part[:] = data
            return
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while buffer:
                if not (count := file.readinto(buffer)):
                    raise DamagedCheckpointError(f"{path} is truncated.")
                buffer = buffer[count:]


@contextmanager
def fetched(path: Path, offset: int, length: int) -> Iterator[None]:
    """One request serves all reads of this range within the context."""
    read_into(path, offset, data := memoryview(bytearray(length)))
    token = _fetched.set((path, offset, data))
    try:
        yield
    finally:
        _fetched.reset(token)


class FileRange(io.RawIOBase):
    """A range of a file, as a file for reading headers. A read never allocates more than the range has left."""

    def __init__(self, path: Path, start: int = 0, length: int | None = None, size: int | None = None) -> None:
        """`size` is the whole file's, for a caller that knows it."""
        size = path.stat().st_size if size is None else size
        self.path, self.start, self.length = path, start, size - start if length is None else length
        if not 0 <= start <= start + self.length <= size:
            raise CheckpointError("it is truncated.")
        self._position, self._ahead = 0, _FIRST_BLOCK
        self._blocks: list[tuple[int, bytearray]] = []  # the latest few, each with its position

    def read(self, size: int | None = -1) -> bytes:
        first = self._position
        last = self.length if size is None or size < 0 else min(first + size, self.length)
        if last <= first:
            return b""
        held = (block for block in reversed(self._blocks) if block[0] <= first and last <= block[0] + len(block[1]))
        at, data = next(held, None) or self._fetch(first, last)
        self._position = last
        return bytes(data[first - at : last - at])

    def _fetch(self, first: int, last: int) -> tuple[int, bytearray]:
        goes_on = any(at <= first <= at + len(data) for at, data in self._blocks[-1:])
        self._ahead = min(2 * self._ahead, _LARGEST_BLOCK) if goes_on else _FIRST_BLOCK
        first, last = min(first, max(self.length - _FIRST_BLOCK, 0)), min(last + self._ahead, self.length)
        read_into(self.path, self.start + first, memoryview(data := bytearray(last - first)))
        self._blocks = [*self._blocks[-3:], (first, data)]
        return first, data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self.length)[whence] + offset) < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def starts_with(path: Path, magic: bytes, offset: int = 0) -> bool:
    return path.is_file() and FileRange(path).read(offset + len(magic))[offset:] == magic
