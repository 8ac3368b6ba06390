"""Shows the user's code full weights, gradients and optimizer state, where a rank holds tensor-parallel shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import DerivedShards, Shard
from lightning_memopt.parallel.sharded_parameter import WeightShard, own_data, unwrapped
from lightning_memopt.parallel.sharded_tensor import ShardedTensor


@dataclass(frozen=True)
class SplitLayout:
    shape: torch.Size
    split: Split
    group: Group = field(compare=False)
    device: torch.device = field(compare=False)

    def cut(self, full: Tensor) -> Tensor:
        spans = self.split.ranges(self.shape[self.split.dim], self.group.rank, self.group.size)
        return torch.cat([full.narrow(self.split.dim, *span) for span in spans], self.split.dim)

    def join(self, local: Tensor) -> Tensor:
        own = (local.full_tensor() if isinstance(local, ShardedTensor) else local).to(self.device).contiguous()
        shards, dim = [torch.empty_like(own) for _ in range(self.group.size)], self.split.dim
        dist.all_gather(shards, own, group=self.group.process_group)
        return torch.cat(
            [each.narrow(dim, *span) for span in self.split.ranges(own.shape[dim], 0, 1) for each in shards], dim
        )


class _SplitWeight(WeightShard):
    @property
    def local(self) -> Tensor:
        return own_data(self.weight)

    def own_gradient(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, ShardedTensor):
            return gradient.shard.local if _is_split(gradient) else self.layout.cut(gradient.full_tensor())
        return self.layout.cut(gradient)

    def shown_gradient(self, gradient: Tensor) -> Tensor:
        return ShardedTensor(Shard(gradient, self.layout, f"the gradient of {self.name}", self.ranks), gradient)


class FullViews:
    """The split layers, the backward pass and the optimizer see the shards, within `local`."""

    def __init__(self) -> None:
        self.optimizers: Sequence[Optimizer] = ()
        self._shards: dict[Tensor, _SplitWeight] = {}
        self._is_state_shown = False

    def apply(
        self,
        layouts: Mapping[nn.Parameter, SplitLayout],
        names: Mapping[nn.Parameter, str],
        ranks: Ranks,
        copies: DerivedShards,
    ) -> None:
        for weight, layout in layouts.items():
            self._shards[weight] = _SplitWeight(weight, torch.empty(0), layout, names[weight], ranks, copies)
            self._shards[weight].wrap()
        self._show_state(True)

    def remove(self) -> None:
        """The optimizers' state stays sharded, and so stays wrapped."""
        for shard in self._shards.values():
            shard.unwrap()

    @contextmanager
    def local(self, *, state: bool = False) -> Iterator[None]:
        was_shown = state and self._is_state_shown
        with unwrapped(self._shards):
            if was_shown:
                self._show_state(False)
            try:
                yield
            finally:
                if was_shown:
                    self._show_state(True)

    def _show_state(self, is_shown: bool) -> None:
        self._is_state_shown = is_shown
        for optimizer in self.optimizers if self._shards else ():
            for weight, entries in optimizer.state.items():
                if shard := self._shards.get(weight):
                    entries.update(
                        {
                            key: _shown(value, shard) if is_shown else _own(value, shard)
                            for key, value in entries.items()
                        }
                    )


def _is_split(tensor: Any) -> bool:
    return (
        isinstance(tensor, ShardedTensor) and isinstance(tensor.shard.layout, SplitLayout) and not tensor.view_of_full
    )


def _shown(value: Any, weight: _SplitWeight) -> Any:
    if not isinstance(value, Tensor) or not value.ndim or value.shape == weight.layout.shape:
        return value
    return ShardedTensor(Shard(value, weight.layout, f"the optimizer's state for {weight.name}", weight.ranks), value)


def _own(value: Any, weight: _SplitWeight) -> Any:
    is_full = isinstance(value, Tensor) and value.shape == weight.layout.shape
    return weight.own_gradient(value) if is_full else value
