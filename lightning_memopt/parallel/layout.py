"""Describes which elements of a tensor each rank holds, and moves them between ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.parallel.mesh import Group

Span = tuple[int, int]


class Layout(Protocol):
    """Tensors with equal layouts can be combined element by element without communication."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def group(self) -> Group: ...

    def cut(self, full: Tensor) -> Tensor:
        """Returns this rank's shard, which may be a view."""

    def join(self, local: Tensor) -> Tensor:
        """Returns the full tensor. Every rank of the group must call it."""


@dataclass(frozen=True)
class FlatLayout:
    """Each rank holds one span of the flattened tensor, which may be empty. The spans ascend with the rank."""

    shape: torch.Size
    spans: tuple[Span, ...]
    group: Group = field(compare=False)
    device: torch.device = field(compare=False)  # that collectives use

    @classmethod
    def by_rows(cls, shape: torch.Size, group: Group, device: torch.device) -> "FlatLayout":
        """Chunks the first dimension, as FSDP2 does."""
        count = -(-shape[0] // group.size) * shape[1:].numel()
        edges = [min(rank * count, shape.numel()) for rank in range(group.size + 1)]
        return cls(shape, tuple(pairwise(edges)), group, device)

    @classmethod
    def owned_by(cls, owner: int, shape: torch.Size, group: Group, device: torch.device) -> "FlatLayout":
        """Gives the full tensor to one rank."""
        spans = tuple((0, shape.numel() * (rank == owner)) for rank in range(group.size))
        return cls(shape, spans, group, device)

    @property
    def span(self) -> Span:
        return self.spans[self.group.rank]

    def cut(self, full: Tensor) -> Tensor:
        return as_stored(full).read_flat(*self.span)  # of a checkpoint's tensor, only these are read

    def join(self, local: Tensor) -> Tensor:
        full = local.new_empty(self.shape.numel(), device=self.device)
        full[slice(*self.span)] = local
        sent = [(rank, full[start:stop]) for rank, (start, stop) in enumerate(self.spans) if stop > start]
        for wait in [start_broadcast(values, rank, self.group) for rank, values in sent]:
            wait()
        return full.view(self.shape)

    def move(self, local: Tensor, target: "FlatLayout") -> Tensor:
        """Returns this rank's shard under `target`. Every rank of the group must call it."""
        if target.spans == self.spans:
            return local
        sent = [_overlap(self.span, span) * local.itemsize for span in target.spans]
        received = [_overlap(target.span, span) * local.itemsize for span in self.spans]
        result = local.new_empty(sum(received) // local.itemsize, device=self.device)
        dist.all_to_all_single(_bytes(result), _bytes(local.to(self.device)), received, sent, self.group.process_group)
        return result

    def on_first_rank(self, local: Tensor) -> Tensor:
        """Returns the full tensor on the group's first rank, and a meta tensor on the others."""
        moved = self.move(local, replace(self, spans=((0, self.shape.numel()),) + ((0, 0),) * (self.group.size - 1)))
        return moved.view(self.shape) if self.group.rank == 0 else local.new_empty(self.shape, device="meta")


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
