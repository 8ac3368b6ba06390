"""Knows which tensor-parallel shard of each weight a rank holds, and converts between that and the full tensor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt.checkpoint.lazy import LazyTensor, as_stored
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.tensor.full_views import FullViews, SplitLayout


def marked_split(weight: Any) -> Split | None:
    """Megatron's layers are built as parts, and say so on their parameters."""
    if not getattr(weight, "tensor_model_parallel", False):
        return None
    return Split(weight.partition_dim % weight.ndim, (1,) * getattr(weight, "partition_stride", 1))


class Placements:
    """A marked weight is always a part, and a planned one during the run. In a group of one, nothing is.

    It outlives the run, since the optimizer's state stays in parts and a checkpoint may be saved after `fit`.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self._device = group, device
        self._planned: dict[Any, tuple[Split, torch.Size]] = {}
        self.full_views = FullViews()

    def of(self, weight: Any) -> Split | None:
        if not isinstance(weight, nn.Parameter) or self.group.size == 1:
            return None
        return self._planned[weight][0] if weight in self._planned else marked_split(weight)

    def full_shape(self, weight: Tensor) -> torch.Size:
        if weight in self._planned:
            return self._planned[weight][1]
        return self._widened(weight.shape, split) if (split := self.of(weight)) else weight.shape

    def is_part(self, weight: Any) -> bool:
        return self.of(weight) is not None and weight.shape != self.full_shape(weight)

    def is_copy(self, weight: Tensor) -> bool:
        """Whether the first rank of the group has the same, and is the one to count it."""
        return self.group.rank > 0 and not self.of(weight)

    # The live weights

    def split(self, planned: Mapping[nn.Parameter, Split]) -> None:
        for weight, split in planned.items():
            self._planned[weight] = (split, weight.shape)
            _resize(weight, self._own_part(weight))

    def make_whole(self) -> None:
        """Every rank must call it."""
        for weight in self._planned:
            _resize(weight, self.joined(weight, weight.detach()).cpu())

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Planned weights are whole within this context, and changes to them are kept. Every rank must enter it."""
        parts = {weight: weight.data for weight in self._planned}
        for weight, part in parts.items():
            with torch.inference_mode(False):  # an inference tensor could never be trained again
                weight.data = self.joined(weight, part)
        try:
            yield
        finally:
            for weight, part in parts.items():
                weight.data = part.copy_(self._own_part(weight))  # ZeRO's flat buffer holds the old tensor

    @contextmanager
    def as_parts(self) -> Iterator[None]:
        """For reading weights that are whole again as they were during the run."""
        with holding({weight: self._own_part(weight) for weight in self._planned if not self.is_part(weight)}):
            yield

    def layouts(self) -> dict[nn.Parameter, SplitLayout]:
        return {
            weight: SplitLayout(shape, split, self.group, self._device)
            for weight, (split, shape) in self._planned.items()
        }

    # Checkpoints

    def joined(self, weight: Any, part: Tensor) -> Tensor:
        """The whole of `part`, which is a weight or a moment of it. The ranks of a group must call it together."""
        if not (split := self.of(weight)):
            return part
        if part.is_meta:
            return part.new_empty(self._widened(part.shape, split))
        return SplitLayout(self._widened(part.shape, split), split, self.group, self._device).join(part)

    def cut_weights(self, model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        """This rank's part of each saved tensor whose weight is a part."""
        return {
            name: LazyTensor(self._cut(weight, as_stored(saved[name]), name))
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name in saved and self.is_part(weight)
        }

    def cut_moments(self, model: nn.Module, saved: OptimizerState) -> OptimizerState:
        state = dict(saved.state)
        for name, weight in model.named_parameters():
            if name in state and self.of(weight):
                state[name] = {
                    key: self._cut(weight, value, name) if isinstance(value, StoredTensor) else value
                    for key, value in state[name].items()
                }
        return OptimizerState(saved.groups, state)

    def _cut(self, weight: Tensor, whole: StoredTensor, name: str) -> StoredTensor:
        split = self.of(weight)
        assert split
        return split.cut(whole, self.group.rank, self.group.size, name)

    def _own_part(self, weight: Tensor) -> Tensor:
        split, shape = self._planned[weight]
        return SplitLayout(shape, split, self.group, self._device).cut(weight.detach())

    def _widened(self, shape: torch.Size, split: Split) -> torch.Size:
        return torch.Size(length * self.group.size if dim == split.dim else length for dim, length in enumerate(shape))


@contextmanager
def holding(values: Mapping[Any, Tensor]) -> Iterator[None]:
    """Within this context each weight has the given value for its data."""
    previous = {weight: weight.data for weight in values}
    for weight, value in values.items():
        weight.data = value
    try:
        yield
    finally:
        for weight, value in previous.items():
            weight.data = value


def _resize(weight: Tensor, data: Tensor) -> None:
    # Autograd goes on expecting the old shape for as long as an old graph lives, unless the dtype changes.
    weight.grad = None
    weight.data = torch.empty(0, dtype=torch.complex64, device=weight.device)
    weight.data = data
