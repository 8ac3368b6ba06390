"""How a tensor is divided among the ranks of a tensor-parallel group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from lightning_memopt.checkpoint.tensors import StoredTensor, Tiled
from lightning_memopt.errors import CheckpointError


@dataclass(frozen=True)
class Split:
    """Along `dim`, the tensor is `parts` laid end to end, and each rank has its slice of every part.

    The parts are relative sizes: (1, 1) is a fused gate and up projection, and (4, 1, 1) grouped Q, K and V.
    """

    dim: int
    parts: tuple[int, ...] = (1,)

    def divides(self, shape: Sequence[int], size: int) -> bool:
        return 0 <= self.dim < len(shape) and shape[self.dim] % (sum(self.parts) * size) == 0

    def ranges(self, length: int, rank: int, size: int) -> list[tuple[int, int]]:
        """The start and length along `dim` of each slice that `rank` has. Uneven ones differ by one."""
        lengths = [length // sum(self.parts) * part for part in self.parts]
        return [
            (start + own * rank // size, own * (rank + 1) // size - own * rank // size)
            for start, own in zip(accumulate(lengths, initial=0), lengths, strict=False)
        ]

    def cut(self, whole: StoredTensor, rank: int, size: int) -> StoredTensor:
        ranges = self.ranges(whole.shape[self.dim], rank, size)
        return concatenated([Narrowed(whole, self.dim, *span) for span in ranges], self.dim, "a tensor-parallel shard")

    def join(self, shards: Sequence[StoredTensor], name: str) -> StoredTensor:
        shape = shards[0].shape
        if not self.divides(shape, 1) or any(shard.shape != shape for shard in shards):
            shapes = ", ".join(str(list(shard.shape)) for shard in shards)
            raise CheckpointError(f"The shards of {name} have shapes {shapes}, which do not join on dim {self.dim}.")
        ranges = self.ranges(shape[self.dim], 0, 1)
        return concatenated([Narrowed(shard, self.dim, *span) for span in ranges for shard in shards], self.dim, name)


class Narrowed(StoredTensor):
    """As `Tensor.narrow`."""

    def __init__(self, source: StoredTensor, dim: int, start: int, length: int) -> None:
        self._source, self.sources, self.dtype = source, [source], source.dtype
        self.shape = torch.Size([*source.shape[:dim], length, *source.shape[dim + 1 :]])
        inner = source.shape[dim + 1 :].numel()
        # A row is all that one index of the dimensions before `dim` holds.
        self._source_row, self._row, self._offset = source.shape[dim] * inner, length * inner, start * inner

    def read_flat(self, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        top, bottom = start // self._row, -(-stop // self._row)
        if bottom - top == 1:
            shift = top * (self._source_row - self._row) + self._offset
            return self._source.read_flat(start + shift, stop + shift)
        rows = torch.empty((bottom - top, self._row), dtype=self.dtype, device="cpu")
        at_once = max(1, self._source.block_bytes // (self._source_row * self.dtype.itemsize))
        for first in range(top, bottom, at_once):
            last = min(first + at_once, bottom)
            wide = self._source.read_flat(first * self._source_row, last * self._source_row).view(last - first, -1)
            rows[first - top : last - top] = wide[:, self._offset : self._offset + self._row]
        return rows.view(-1)[start - top * self._row : stop - top * self._row]


def concatenated(tensors: Sequence[StoredTensor], dim: int, name: str) -> StoredTensor:
    """As `torch.cat`."""
    if len(tensors) == 1:
        return tensors[0]
    *starts, total = accumulate((tensor.shape[dim] for tensor in tensors), initial=0)
    shape = [total if axis == dim else length for axis, length in enumerate(tensors[0].shape)]
    corners = ([start if axis == dim else 0 for axis in range(len(shape))] for start in starts)
    return Tiled(list(zip(corners, tensors, strict=True)), shape, name)
