"""Whole, unpadded tensors that are read only when asked for."""

import ctypes
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_memopt.checkpoint.checksums import Checksum, overlapping
from lightning_memopt.checkpoint.files import REQUEST_BYTES, read_into
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.errors import CheckpointError

CHUNK_BYTES = 1 << 20
CRC_AS_READ = "_memopt_crc32"  # spares a writer that copies the tensor from computing it again

Run = tuple["StoredTensor", int, int]  # a source, and a range of its flat elements


class StoredTensor(ABC):
    shape: torch.Size
    dtype: torch.dtype
    sources: Sequence["StoredTensor"] = ()  # what it is computed from
    requires_grad: bool | None = None  # if it was saved as a Parameter

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @abstractmethod
    def read_flat(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` in row-major order. The result may share memory with the source."""

    def read(self) -> Tensor:
        return self.read_flat(0, self.numel).view(self.shape)

    def chunks(self, elements: int | None = None) -> Iterator[Tensor]:
        elements = elements or CHUNK_BYTES // self.dtype.itemsize
        at_once = elements * max(1, self.block_bytes // (elements * self.dtype.itemsize))
        for start in range(0, self.numel, at_once):
            block = self.read_flat(start, min(start + at_once, self.numel))
            yield from block.split(elements) if len(block) > elements else [block]

    @cached_property
    def block_bytes(self) -> int:
        """How much to read at a time: more from a store, where each request waits for its answer."""
        return max((source.block_bytes for source, _, _ in self.runs(0, self.numel)), default=CHUNK_BYTES)

    def runs(self, start: int, stop: int) -> Iterable[Run]:
        """Returns what reading these elements may read."""
        return [(source, 0, source.numel) for source in self.sources]

    def checksums(self, start: int = 0, stop: int | None = None) -> Iterator[Checksum]:
        """Yields the checksums that cover these elements."""
        for source, first, last in self.runs(start, self.numel if stop is None else stop):
            yield from source.checksums(first, last)


class InMemory(StoredTensor):
    """An ordinary tensor, which may be mapped from a file."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._tensor.reshape(-1)[start:stop]

    def read(self) -> Tensor:
        return self._tensor

    def chunks(self, elements: int | None = None) -> Iterator[Tensor]:
        return StoredTensor.chunks(InMemory(self._tensor.contiguous()), elements)


class InFile(StoredTensor):
    """Row-major elements from byte `offset` of a file. Two of them over the same bytes are equal: that is a tie."""

    def __init__(
        self, path: Path, offset: int, shape: Sequence[int], dtype: torch.dtype, checksums: Sequence[Checksum] = ()
    ) -> None:
        self.path, self.offset, self.shape, self.dtype = path, offset, torch.Size(shape), dtype
        self._checksums = checksums

    @cached_property
    def block_bytes(self) -> int:
        return CHUNK_BYTES if is_local(self.path) else REQUEST_BYTES

    def checksums(self, start: int = 0, stop: int | None = None) -> Iterator[Checksum]:
        edges = (start, self.numel if stop is None else stop)
        return overlapping(self._checksums, *(self.offset + edge * self.dtype.itemsize for edge in edges))

    def read_flat(self, start: int, stop: int) -> Tensor:
        flat = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        offset = self.offset + start * self.dtype.itemsize
        read_into(self.path, offset, data := raw_bytes(flat))
        for checksum in self.checksums(start, stop):
            if (crc := checksum.owner.check(checksum, offset, data)) is not None:
                setattr(flat, CRC_AS_READ, crc)
        return flat

    def __eq__(self, other: object) -> bool:
        fields = ("path", "offset", "shape", "dtype")
        return isinstance(other, InFile) and all(getattr(self, name) == getattr(other, name) for name in fields)

    def __hash__(self) -> int:
        return hash((self.path, self.offset))


class Strided(StoredTensor):
    """A view of `span`, the flat run from its first element to its last. Any read takes all of that."""

    def __init__(self, span: StoredTensor, shape: Sequence[int], strides: Sequence[int]) -> None:
        self._span, self._strides, self.sources = span, strides, [span]
        self.shape, self.dtype = torch.Size(shape), span.dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._span.read().as_strided(self.shape, self._strides).reshape(-1)[start:stop]

    def chunks(self, elements: int | None = None) -> Iterator[Tensor]:
        yield from InMemory(self.read()).chunks(elements)


class Joined(StoredTensor):
    """Runs of other tensors, end to end."""

    def __init__(self, runs: Sequence[Run], shape: Sequence[int], name: str) -> None:
        self.shape, self.dtype = torch.Size(shape), runs[0][0].dtype
        self._runs = [run for run in runs if run[2] > run[1]]
        self._ends = list(accumulate(stop - start for _, start, stop in self._runs))
        is_there = all(0 <= start < stop <= source.numel for source, start, stop in self._runs)
        if not is_there or (self._ends or [0])[-1] != self.numel or any(run[0].dtype != self.dtype for run in runs):
            raise CheckpointError(f"The shards do not hold {name} with its shape {list(shape)}.")

    def runs(self, start: int, stop: int) -> list[Run]:
        found = []
        for index in range(bisect_right(self._ends, start), len(self._runs)):
            source, first, last = self._runs[index]
            shift = last - self._ends[index]
            if first - shift >= stop:
                break
            found.append((source, max(first, start + shift), min(last, stop + shift)))
        return found

    def read_flat(self, start: int, stop: int) -> Tensor:
        parts = [source.read_flat(first, last) for source, first, last in self.runs(start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0, dtype=self.dtype)])


def joined(parts: Sequence[StoredTensor], name: str, shape: Sequence[int] | None = None) -> Joined:
    """Whole tensors end to end, flat unless given a `shape`."""
    shape = [sum(part.numel for part in parts)] if shape is None else shape
    return Joined([(part, 0, part.numel) for part in parts], shape, name)


def leading(flat: StoredTensor, shape: tuple[int, ...], name: str, offset: int = 0) -> StoredTensor:
    """The tensor that starts at `offset` of a flat one."""
    return Joined([(flat, offset, offset + math.prod(shape))], shape, name)


class Tiled(StoredTensor):
    """Boxes that fill a tensor, each given with the index of its first element."""

    def __init__(self, tiles: Sequence[tuple[Sequence[int], StoredTensor]], shape: Sequence[int], name: str) -> None:
        self.shape, self.dtype = torch.Size(shape), tiles[0][1].dtype
        self._tiles = [(corner, tile) for corner, tile in tiles if tile.numel]
        self.sources = [tile for _, tile in self._tiles]
        if not self._is_filled():
            raise CheckpointError(f"The shards do not hold {name} with its shape {list(shape)}.")

    def read_flat(self, start: int, stop: int) -> Tensor:
        if not self.shape or start == stop:
            return self._tiles[0][1].read_flat(0, 1) if stop > start else torch.empty(0, dtype=self.dtype)
        row = self.numel // self.shape[0]
        if all(tile.shape[1:] == self.shape[1:] for _, tile in self._tiles):  # so no row is read in part and again
            flat = torch.empty(stop - start, dtype=self.dtype, device="cpu")
            for corner, tile in self._tiles:
                first, last = max(start, at := corner[0] * row), min(stop, at + tile.numel)
                if first < last:
                    flat[first - start : last - start] = tile.read_flat(first - at, last - at)
            return flat
        top, bottom = start // row, -(-stop // row)
        rows = torch.empty((bottom - top, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for corner, tile in self._tiles:
            first, last = max(top, corner[0]), min(bottom, corner[0] + tile.shape[0])
            if first < last:
                width = tile.numel // tile.shape[0]
                part = tile.read_flat((first - corner[0]) * width, (last - corner[0]) * width)
                across = (slice(at, at + size) for at, size in zip(corner[1:], tile.shape[1:], strict=True))
                rows[first - top : last - top, *across] = part.view(last - first, *tile.shape[1:])
        return rows.view(-1)[start - top * row : stop - top * row]

    def _is_filled(self) -> bool:
        if sum(tile.numel for _, tile in self._tiles) != self.numel:
            return False
        if any(not len(corner) == len(tile.shape) == len(self.shape) for corner, tile in self._tiles):
            return False
        if any(tile.dtype != self.dtype for _, tile in self._tiles):
            return False
        if not self.shape or not self._tiles:
            return True
        low = torch.tensor([list(corner) for corner, _ in self._tiles])
        high = low + torch.tensor([tile.shape for _, tile in self._tiles])
        inside = (low >= 0).all() and (high <= torch.tensor(self.shape)).all()
        return bool(inside) and all(
            ((low < end) & (high > at)).all(1).sum() == 1 for at, end in zip(low, high, strict=True)
        )


class Cast(StoredTensor):
    def __init__(self, source: StoredTensor, dtype: torch.dtype) -> None:
        self._source, self.shape, self.dtype = source, source.shape, dtype
        self.sources = [source]

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._source.read_flat(start, stop).to(self.dtype)

    def chunks(self, elements: int | None = None) -> Iterator[Tensor]:
        chunks = self._source.chunks(elements or CHUNK_BYTES // self.dtype.itemsize)
        return (chunk.to(self.dtype) for chunk in chunks)


def raw_bytes(tensor: Tensor) -> memoryview:
    """The elements in row-major order, without a copy where they already lie so."""
    if not tensor.numel():
        return memoryview(b"")
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # `Tensor.numpy` would forbid resizing its storage from then on, which FSDP2 does.
    array: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    array.owner = dense
    return memoryview(array).cast("B")


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Bit for bit."""
    if (first.numel, first.dtype) != (second.numel, second.dtype):
        return False
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(bytes(raw_bytes(ours)) == bytes(raw_bytes(theirs)) for ours, theirs in pairs)
