"""Describes which elements of a tensor each rank holds, and moves them between ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt.checkpoint.lazy import LazyTensor, as_stored, materialized
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.parallel.mesh import Group

Span = tuple[int, int]
Box = tuple[Sequence[int], Tensor]  # values, with the index of their first element


@dataclass(frozen=True)
class FlatCut:
    """ZeRO's: each rank holds one span of the flattened tensor, which may be empty. The spans ascend with the rank."""

    shape: torch.Size
    spans: tuple[Span, ...]
    group: Group
    device: torch.device = field(compare=False)  # that collectives use

    @classmethod
    def by_rows(cls, shape: torch.Size, group: Group, device: torch.device) -> "FlatCut":
        """Chunks the first dimension, as FSDP2 does."""
        count = -(-shape[0] // group.size) * shape[1:].numel()
        edges = [min(rank * count, shape.numel()) for rank in range(group.size + 1)]
        return cls(shape, tuple(pairwise(edges)), group, device)

    @classmethod
    def owned_by(cls, owner: int, shape: torch.Size, group: Group, device: torch.device) -> "FlatCut":
        """Gives the full tensor to one rank."""
        spans = tuple((0, shape.numel() * (rank == owner)) for rank in range(group.size))
        return cls(shape, spans, group, device)

    @property
    def span(self) -> Span:
        return self.spans[self.group.rank]

    @property
    def local_shape(self) -> torch.Size:
        """Is that of the tensor for a rank that holds all of it."""
        start, stop = self.span
        return self.shape if stop - start == self.shape.numel() else torch.Size([stop - start])

    def cut(self, whole: Tensor) -> Tensor:
        return as_stored(whole).read_flat(*self.span)

    def join(self, local: Tensor) -> Tensor:
        whole = local.new_empty(self.shape.numel(), device=self.device)
        whole[slice(*self.span)] = local.flatten()
        sent = [(rank, whole[start:stop]) for rank, (start, stop) in enumerate(self.spans) if stop > start]
        for wait in [start_broadcast(values, rank, self.group) for rank, values in sent]:
            wait()
        return whole.view(self.shape)

    def gather(self, local: Tensor, owner: int) -> Tensor:
        """Returns the whole on the group's rank `owner`, and a meta tensor on the others."""
        moved = self.move(local, self.owned_by(owner, self.shape, self.group, self.device))
        return moved.view(self.shape) if self.group.rank == owner else local.new_empty(self.shape, device="meta")

    def move(self, local: Tensor, target: "FlatCut") -> Tensor:
        """Returns this rank's span under `target`, which cuts for the same group."""
        if target.spans == self.spans:
            return local
        sent = [_overlap(self.span, span) * local.itemsize for span in target.spans]
        received = [_overlap(target.span, span) * local.itemsize for span in self.spans]
        result = local.new_empty(sum(received) // local.itemsize, device=self.device)
        dist.all_to_all_single(_bytes(result), _bytes(local.to(self.device)), received, sent, self.group.process_group)
        return result

    def placed(self, boxes: Sequence[Box]) -> list[Box]:
        """The span must be of whole rows."""
        (start, stop), row = self.span, self.shape[1:]
        corner = [start // max(row.numel(), 1), *[0] * len(row)][: len(self.shape)]
        return [(corner, values.view(-1, *row) if corner else values.view(())) for _, values in boxes if start < stop]


@dataclass(frozen=True)
class TensorCut:
    """Tensor parallelism's: each rank holds a slice along one dimension, or one slice of each fused projection."""

    shape: torch.Size
    split: Split
    group: Group
    device: torch.device = field(compare=False)

    def slices(self, rank: int) -> list[tuple[int, int]]:
        """Returns the start and the length of each."""
        return self.split.ranges(self.shape[self.split.dim], rank, self.group.size)

    @cached_property
    def local_shape(self) -> torch.Size:
        return self._shape_on(self.group.rank)

    def cut(self, whole: Tensor) -> Tensor:
        if isinstance(whole, LazyTensor):
            return LazyTensor(self.split.cut(whole.stored, self.group.rank, self.group.size))
        return self._part_of(whole, self.group.rank)

    def join(self, local: Tensor) -> Tensor:
        return self._interleaved(self._end_to_end.join(local))

    def gather(self, local: Tensor, owner: int) -> Tensor:
        parts = self._end_to_end.gather(local, owner)
        return parts.view(self.shape) if parts.is_meta else self._interleaved(parts)

    def scatter(self, whole: Tensor, owner: int) -> Tensor:
        """Undoes `gather`. Of the other ranks' `whole` only the dtype counts."""
        ranks = range(self.group.size if self.group.rank == owner else 0)
        parts = torch.cat([whole.new_empty(0), *(self._part_of(whole, rank).flatten() for rank in ranks)])
        source = FlatCut.owned_by(owner, self.shape, self.group, self.device)
        return source.move(parts, self._end_to_end).view(self.local_shape)

    def placed(self, boxes: Sequence[Box]) -> list[Box]:
        dim, own, placed = self.split.dim, 0, list[Box]()
        for target, length in self.slices(self.group.rank):
            for corner, values in boxes:
                start, stop = max(own, corner[dim]), min(own + length, corner[dim] + values.shape[dim])
                if start < stop:
                    moved = [*corner[:dim], target + start - own, *corner[dim + 1 :]]
                    placed.append((moved, values.narrow(dim, start - corner[dim], stop - start)))
            own += length
        return placed

    @cached_property
    def _end_to_end(self) -> FlatCut:
        """Cuts a tensor that has the ranks' parts one after another, which is how they travel."""
        edges = accumulate((self._shape_on(rank).numel() for rank in range(self.group.size)), initial=0)
        return FlatCut(torch.Size([self.shape.numel()]), tuple(pairwise(edges)), self.group, self.device)

    def _shape_on(self, rank: int) -> torch.Size:
        dim = self.split.dim
        return torch.Size([*self.shape[:dim], sum(length for _, length in self.slices(rank)), *self.shape[dim + 1 :]])

    def _part_of(self, whole: Tensor, rank: int) -> Tensor:
        return torch.cat([whole.narrow(self.split.dim, *each) for each in self.slices(rank)], self.split.dim)

    def _interleaved(self, flat: Tensor) -> Tensor:
        if self.split == Split(0):
            return flat.view(self.shape)
        pieces = [
            flat[slice(*span)].view(self._shape_on(rank)).split([each for _, each in self.slices(rank)], self.split.dim)
            for rank, span in enumerate(self._end_to_end.spans)
        ]
        return torch.cat([piece for fused in zip(*pieces, strict=True) for piece in fused], self.split.dim)


Cut = FlatCut | TensorCut


@dataclass(frozen=True)
class Layout:
    """Each cut divides what the one before it has left a rank. Ranks that no cut tells apart hold the same.

    Tensors with equal layouts can be combined element by element. What moves values needs all ranks of the cuts.
    """

    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, *cuts: Cut | None) -> "Layout":
        return cls(tuple(filter(None, cuts)))

    @property
    def shape(self) -> torch.Size:
        return self.cuts[0].shape

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(cut.group for cut in self.cuts if cut.group.size > 1)

    @property
    def ranks(self) -> int:
        """Counts those that hold one copy between them."""
        return math.prod(cut.group.size for cut in self.cuts)

    def cut(self, full: Tensor) -> Tensor:
        """Returns this rank's shard, which may be a view. Of a checkpoint's tensor only that is read."""
        for cut in self.cuts:
            if cut is self.cuts[-1] or cut.local_shape != cut.shape:
                full = cut.cut(full)
        return materialized(full)

    def join(self, local: Tensor) -> Tensor:
        for cut in reversed(self.cuts):
            local = cut.join(local)
        return local

    def on_first_rank(self, local: Tensor) -> Tensor:
        """Returns the full tensor on the first of the ranks, and a meta tensor on the others."""
        for cut in reversed(self.cuts):
            local = local.new_empty(cut.shape) if local.is_meta else cut.gather(local, 0)
        return local

    def move(self, local: Tensor, target: "Layout") -> Tensor:
        """Returns this rank's shard under `target`."""
        if self == target:
            return local
        (*outer, last), (*outer_wanted, wanted) = self.cuts, target.cuts
        is_flat = isinstance(last, FlatCut) and isinstance(wanted, FlatCut)
        if is_flat and outer == outer_wanted and last.group == wanted.group:
            return last.move(local, wanted)  # type: ignore[union-attr, arg-type]
        return target.cut(self.join(local)).clone()

    def boxes(self, local: Tensor) -> list[Box]:
        """Returns where this rank's elements lie in the full tensor."""
        boxes: list[Box] = [([0] * local.ndim, local)]
        for cut in reversed(self.cuts):
            boxes = cut.placed(boxes)
        return boxes


def start_broadcast(tensor: Tensor, source: int, group: Group) -> Callable[[], None]:
    """Begins to overwrite `tensor` with that of the group's rank `source`, and returns a function that waits for it."""
    if group.size == 1:
        return lambda: None
    values = tensor.contiguous()
    work = dist.broadcast(_bytes(values), group.members[source], group.process_group, async_op=True)

    def wait() -> None:
        work.wait()
        if values is not tensor:
            tensor.copy_(values)

    return wait


def _bytes(tensor: Tensor) -> Tensor:
    """Collectives take bytes on every backend, unlike some dtypes."""
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def _overlap(first: Span, second: Span) -> int:
    return max(min(first[1], second[1]) - max(first[0], second[0]), 0)
