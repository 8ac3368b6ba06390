"""Compares the bytes that are read from a checkpoint with the CRC-32s that its files record."""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint.files import REQUEST_BYTES, read_into
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError, listed

try:
    from zlib_ng.zlib_ng import crc32, crc32_combine
except ImportError:  # on a platform without its wheels: the same values, many times slower
    from zlib import crc32

    def crc32_combine(first: int, second: int, length: int, /) -> int:
        zeros, shifted = memoryview(bytes(min(length, _BUFFER))), first ^ 0xFFFFFFFF
        for done in range(0, length if first else 0, _BUFFER):
            shifted = crc32(zeros[: length - done], shifted)
        return shifted ^ 0xFFFFFFFF ^ second


_BUFFER = 1 << 19  # stays in the processor's cache between the read and the checksum
_SMALL = 1 << 20
_SHOWN = 40

_collecting: ContextVar["Checksums | None"] = ContextVar("checksums", default=None)
_pieces: ContextVar["dict[Checksum, set[Piece]] | None"] = ContextVar("pieces", default=None)

Piece = tuple[int, int, int]  # a range of a file, and the CRC-32 of what was read from it


class Checksum:
    """The CRC-32 of a range of a file. It is computed from the reads that pass by, so few bytes are read twice."""

    def __init__(self, owner: "Checksums", path: Path, start: int, stop: int, expected: int) -> None:
        self.owner, self.path, self.start, self.stop, self._expected = owner, path, start, stop, expected
        self._progress = start, 0  # one value, so that threads can at worst repeat each other's work

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def feed(self, offset: int, data: memoryview) -> int | None:
        """Takes in `data`, which was read from `offset`. Returns its own CRC-32 if that came out on the way."""
        position, crc = self._read_until(offset)
        part = data[position - offset : self.stop - offset]
        own = crc32(part)
        self._progress = position + len(part), crc32_combine(crc, own, len(part))
        return own if len(part) == len(data) else None

    @property
    def is_verified(self) -> bool:
        return self._progress == (self.stop, self._expected)

    def verify(self) -> None:
        if self._read_until(self.stop)[1] != self._expected:
            raise self._damage()

    def verify_pieces(self, pieces: Collection[Piece]) -> None:
        """Proves what several processes have read. It reads only what none has, or what their pieces cut across."""
        known = {(first, last): crc for first, last, crc in pieces}
        until = {self.start: 0}
        for first, last in pairwise(sorted({self.start, self.stop, *(edge for span in known for edge in span)})):
            crc = known[first, last] if (first, last) in known else self._crc32(first, last, 0)
            until[last] = crc32_combine(until[first], crc, last - first)
        claims = [(self.start, self.stop, self._expected), *pieces]
        if any(crc32_combine(until[first], crc, last - first) != until[last] for first, last, crc in claims):
            raise self._damage()

    def _damage(self) -> DamagedCheckpointError:
        names = self.owner.tensors_in(self)
        what = f"bytes {self.start:,} to {self.stop:,}"
        what = f"{'one of ' * (len(names) > 1)}{listed(names, _SHOWN)} ({what})" if names else what
        return DamagedCheckpointError(f"{self.path} is damaged: the checksum is wrong for {what}.")

    def accept(self) -> None:
        """Takes the word of another process, which has verified the same file."""
        self._progress = self.stop, self._expected

    def _read_until(self, end: int) -> tuple[int, int]:
        position, crc = self._progress
        if position < end:
            self._progress = position, crc = end, self._crc32(position, end, crc)
        return position, crc

    def _crc32(self, start: int, stop: int, crc: int) -> int:
        buffer = memoryview(bytearray(min(_BUFFER if is_local(self.path) else REQUEST_BYTES, stop - start)))
        for position in range(start, stop, len(buffer)):
            read_into(self.path, position, part := buffer[: stop - position])
            crc = crc32(part, crc)
        return crc


def _no_names(checksum: Checksum) -> list[str]:
    return []


class Checksums:
    """All the checksums of one checkpoint. A read returns only verified bytes, unless it is within `deferred`."""

    def __init__(self) -> None:
        self.tensors_in: Callable[[Checksum], list[str]] = _no_names
        self._known: dict[tuple[Path, int, int, int], Checksum] = {}
        self._touched: dict[Checksum, None] | None = None
        self._is_probing = False
        self.unopened: list[Callable[[], Any]] = []  # each adds those of an archive that a reader has put off opening

    def __iter__(self) -> Iterator[Checksum]:
        for open_archive in self.unopened:
            open_archive()
        return iter(self._known.values())

    @classmethod
    def current(cls) -> "Checksums":
        """Returns those of the checkpoint that is being opened. A file that is read by itself gets its own."""
        return _collecting.get() or cls()

    def add(self, path: Path, start: int, stop: int, expected: int) -> Checksum:
        return self._known.setdefault((path, start, stop, expected), Checksum(self, path, start, stop, expected))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Gathers the checksums of the files that a reader opens.

        A reader probes a few elements of large tensors, which is no reason to read the rest of them.
        """
        with self.adding(), self.deferred(probing=True):
            yield

    @contextmanager
    def adding(self) -> Iterator[None]:
        token = _collecting.set(self)
        try:
            yield
        finally:
            _collecting.reset(token)

    @contextmanager
    def deferred(self, *, probing: bool = False) -> Iterator[None]:
        """Verifies on leaving whatever was read within, for a caller that can still discard its result."""
        touched: dict[Checksum, None] = {}
        self._touched, self._is_probing = touched, probing
        try:
            yield
        except DamagedCheckpointError:
            raise
        except CheckpointError:  # such as replicas that differ, of which damage is the better explanation
            verify(touched)
            raise
        finally:
            self._touched, self._is_probing = None, False
        verify(touched)

    def check(self, checksum: Checksum, offset: int, data: memoryview) -> int | None:
        """Feeds `checksum`. For a writer within `deferred`, returns the CRC-32 of `data` if that is known."""
        if self._is_probing and checksum.nbytes > max(_SMALL, 2 * len(data)):
            return None
        if (pieces := _pieces.get()) is not None and not checksum.is_verified:
            first, last = max(offset, checksum.start), min(offset + len(data), checksum.stop)
            pieces.setdefault(checksum, set()).add((first, last, crc32(data[first - offset : last - offset])))
            return None
        crc = checksum.feed(offset, data)
        if self._touched is None:
            checksum.verify()
            return None
        self._touched[checksum] = None
        return None if self._is_probing else crc


def verify(checksums: Iterable[Checksum]) -> None:
    for checksum in checksums:
        checksum.verify()


@contextmanager
def noting_pieces() -> Iterator[dict[Checksum, set[Piece]]]:
    """Yields what is read within, unverified. The caller must give it to `verify_pieces`."""
    pieces: dict[Checksum, set[Piece]] = {}
    token = _pieces.set(pieces)
    try:
        yield pieces
    finally:
        _pieces.reset(token)


@contextmanager
def verifying_meanwhile(checksums: Iterable[Checksum]) -> Iterator[None]:
    """Verifies on another thread, and waits for that on leaving."""
    pool = ThreadPoolExecutor(1, "memopt-checksums")
    try:
        results = [pool.submit(checksum.verify) for checksum in checksums]
        yield
        _wait_for(results)
    finally:
        pool.shutdown(cancel_futures=True)


def _wait_for(results: Iterable[Future[None]]) -> None:
    for result in results:
        result.result()


def share_of(checksums: Iterable[Checksum], index: int, count: int) -> list[Checksum]:
    """Returns one of `count` runs of about equal size, which together are all of `checksums`."""
    ordered = sorted(checksums, key=lambda checksum: (checksum.path, checksum.start))
    ends = list(accumulate(checksum.nbytes for checksum in ordered))
    pairs = zip(ordered, ends, strict=True)
    return [checksum for checksum, end in pairs if (end - checksum.nbytes // 2) * count // (ends[-1] + 1) == index]


def overlapping(checksums: Sequence[Checksum], start: int, stop: int) -> Iterator[Checksum]:
    """Yields those of `checksums`, which lie end to end in one file, that cover any of these bytes."""
    for index in range(bisect_right(checksums, start, key=lambda checksum: checksum.stop), len(checksums)):
        if max(checksums[index].start, start) >= stop:
            return
        yield checksums[index]


def crc32_of_json(value: Any) -> int:
    """Depends on neither the spacing nor the order of keys."""
    return crc32(json.dumps(value, sort_keys=True).encode())
