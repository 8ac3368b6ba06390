"""Knows how tensor parallelism cuts each weight, and shows the user's code the full weights and gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.parallel.layout import Layout, TensorCut
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import DerivedShards, Shard
from lightning_memopt.parallel.sharded_parameter import WeightShard, own_data, set_own_data, shard_of, unwrapped
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded

Keep = Callable[[Tensor], Tensor]  # copies a tensor to where it is to stay


def marked_split(weight: Any) -> Split | None:
    """Megatron's layers are built as parts, and say so on their parameters."""
    if not getattr(weight, "tensor_model_parallel", False):
        return None
    return Split(weight.partition_dim % weight.ndim, (1,) * getattr(weight, "partition_stride", 1))


class SplitWeight(WeightShard):
    """Has a rank's part of a weight, which at stage 3 the `inner` shard cuts again."""

    tensor_cut: TensorCut
    inner: WeightShard | None
    is_local_in_backward = True

    def cover(self, cut: TensorCut) -> None:
        self.tensor_cut, self.inner = cut, shard_of(self.weight)
        self.layout = Layout.of(cut, *(self.inner.layout.cuts if self.inner else ()))
        self.wrap()

    @property
    def local(self) -> Tensor:
        return self.inner.local if self.inner else own_data(self.weight)

    @property
    def computes_locally(self) -> bool:  # type: ignore[override]
        return not self.inner or self.inner.full is None

    def read(self, *, to_write: bool = False) -> Tensor:
        if self.full is not None or not self.inner:
            return super().read()
        part = self.inner.read()
        self.require_ranks("Reading", Layout.of(self.tensor_cut))
        with torch.inference_mode(False), torch.no_grad():
            return self.tensor_cut.join(part)

    def write(self, full: Tensor) -> None:
        self.inner.write(self.tensor_cut.cut(full)) if self.inner and self.full is None else super().write(full)

    def note_change(self) -> None:
        if self.inner:
            self.inner.note_change()

    def own_gradient(self, gradient: Tensor) -> Tensor:
        if not (is_sharded(gradient) and gradient.shard.layout.cuts[0] == self.tensor_cut):
            return self.tensor_cut.cut(gradient.full_tensor() if isinstance(gradient, ShardedTensor) else gradient)
        local, others = gradient.shard.local, gradient.shard.layout.cuts[1:]
        return self._gradient(local, Layout(others), gradient) if others else local

    def shown_gradient(self, gradient: Tensor) -> Tensor:
        if is_sharded(gradient):
            return self._gradient(
                gradient.shard.local, Layout.of(self.tensor_cut, *gradient.shard.layout.cuts), gradient
            )
        return self._gradient(gradient, Layout.of(self.tensor_cut), gradient)

    def _gradient(self, local: Tensor, layout: Layout, like: Tensor) -> Tensor:
        return ShardedTensor(Shard(local, layout, f"the gradient of {self.name}", self.ranks), like)


class Placements:
    """A marked weight is always a part, and a planned one during the run. In a group of one, nothing is.

    It outlives the run, since a checkpoint may be saved after `fit`.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, device: torch.device, copies: DerivedShards) -> None:
        self._model, self._ranks, self._device, self._copies = model, ranks, device, copies
        self._planned: dict[Any, TensorCut] = {}
        self._shards: dict[Any, SplitWeight] = {}

    def cut_of(self, weight: Any) -> TensorCut | None:
        group = self._ranks.tensor
        if weight in self._planned or group.size == 1 or not (split := marked_split(weight)):
            return self._planned.get(weight)
        shape = [length * (group.size if dim == split.dim else 1) for dim, length in enumerate(own_data(weight).shape)]
        return TensorCut(torch.Size(shape), split, group, self._device)

    def part_of(self, weight: Any, full: Tensor) -> Tensor:
        """Takes a tensor of the weight's full shape. One of a checkpoint's is still not read."""
        return cut.cut(full) if (cut := self.cut_of(weight)) else full

    def on_first_rank(self, weight: Any, part: Tensor) -> Tensor:
        """Undoes `part_of` on the group's first rank. The others get a meta tensor."""
        return Layout.of(self.cut_of(weight)).on_first_rank(part)

    # From the start of the run to its end

    def split(self, weight: nn.Parameter, split: Split, full: Tensor, keep: Keep) -> None:
        cut = self._planned[weight] = TensorCut(weight.shape, split, self._ranks.tensor, self._device)
        resize(weight, keep(cut.cut(full)))

    def wrap(self, kinds: Mapping[nn.Parameter, type[SplitWeight]]) -> dict[Any, SplitWeight]:
        """From now on operators see the planned weights as full ones. It follows ZeRO's wrapping."""
        for name, weight in self._model.named_parameters():
            if cut := self._planned.get(weight):
                if weight not in self._shards:
                    self._shards[weight] = self._shard(kinds.get(weight, SplitWeight), weight, name)
                self._shards[weight].cover(cut)
        return self._shards

    def unwrap(self) -> None:
        for shard in self._shards.values():
            shard.unwrap()
            shard.inner = None

    def make_whole(self, keep: Keep) -> None:
        """Every rank must call it."""
        for weight, cut in self._planned.items():
            resize(weight, keep(cut.join(weight.detach())))

    # Views

    def local(self, weights: Iterable[nn.Parameter] | None = None) -> AbstractContextManager[None]:
        """Within this context these weights, or all, and their gradients are this rank's parts."""
        return unwrapped(self._shards.values() if weights is None else map(self._shards.get, weights))

    @contextmanager
    def full_views(self) -> Iterator[None]:
        """Within this context the marked weights act as full ones too, so their layers cannot run."""
        with ExitStack() as stack:
            for name, weight in self._model.named_parameters() if self._ranks.tensor.size > 1 else ():
                is_covered = weight in self._planned or isinstance(shard_of(weight), SplitWeight)
                if not is_covered and (cut := self.cut_of(weight)):
                    (shard := self._shard(SplitWeight, weight, name)).cover(cut)
                    stack.callback(shard.unwrap)
            yield

    @contextmanager
    def gathered(self, keep: Keep) -> Iterator[None]:
        """Planned weights are whole within this context, and changes to them are kept. Every rank must enter it."""
        with self.local():
            parts = {weight: weight.data for weight in self._planned}
            for weight, part in parts.items():
                with torch.inference_mode(False):  # an inference tensor could never be trained again
                    weight.data = keep(self._planned[weight].join(part))
            try:
                yield
            finally:
                for weight, part in parts.items():
                    weight.data = part.copy_(self.part_of(weight, weight.data))  # ZeRO's flat buffer holds `part`

    @contextmanager
    def as_parts(self, weights: Iterable[nn.Parameter]) -> Iterator[None]:
        """Is the local view for reading, also where the weights are whole again or have `full_views`."""
        weights = list(filter(self.cut_of, weights))
        with unwrapped(map(shard_of, weights)):
            whole = [each for each in weights if each in self._planned and each.shape == self._planned[each].shape]
            with holding({weight: self.part_of(weight, weight.data) for weight in whole}):
                yield

    def _shard(self, kind: type[SplitWeight], weight: nn.Parameter, name: str) -> SplitWeight:
        return kind(weight, torch.empty(0), Layout(()), name, self._ranks, self._copies)


@contextmanager
def holding(values: Mapping[Any, Tensor]) -> Iterator[None]:
    """Within this context each weight has the given value for its data."""
    previous = {weight: own_data(weight) for weight in values}
    for weight, value in values.items():
        set_own_data(weight, value)
    try:
        yield
    finally:
        for weight, value in previous.items():
            set_own_data(weight, value)


def resize(weight: Tensor, data: Tensor) -> None:
    # Autograd goes on expecting the old shape for as long as an old graph lives, unless the dtype changes.
    weight.grad = None
    weight.data = torch.empty(0, dtype=torch.complex64, device=weight.device)
    weight.data = data
