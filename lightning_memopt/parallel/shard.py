"""Holds this rank's elements of a sharded tensor, and gathers the others when they are needed."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_memopt._compat.torch import TensorWithoutData, as_ordinary_tensors
from lightning_memopt.parallel.layout import Layout
from lightning_memopt.parallel.ranks import Ranks

ADVICE = (
    "Do it on all ranks, or for weights inside `trainer.strategy.gathered_weights()`, which all ranks enter and where "
    "one may act alone."
)


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor that takes no memory. Code that gets past the dispatcher reads NaN from it, and cannot crash."""
    return _filler(dtype, device).expand(shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.data_ptr() == _filler(tensor.dtype, tensor.device).data_ptr()


@cache
def _filler(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), as_ordinary_tensors():
        return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


class Shard:
    """Backs a `ShardedTensor` and all its views."""

    computes_locally = True  # else even an element-wise operator takes the full tensor

    def __init__(
        self, local: Tensor, layout: Layout, name: str, ranks: Ranks, copies: "DerivedShards | None" = None
    ) -> None:
        self._local, self.layout, self.name, self.ranks, self.copies = local, layout, name, ranks, copies
        self.tensors: WeakValueDictionary[int, TensorWithoutData] = WeakValueDictionary()
        self._full: Tensor | None = None

    @property
    def local(self) -> Tensor:
        return self._local

    @property
    def full(self) -> Tensor | None:
        """Is the full tensor while this rank has it. Operators then act on that, and not on `local`."""
        return self._full

    def hold(self, full: Tensor | None) -> None:
        """Sets `full`, also as the tensors' own data: `weight.data = tensor` would not go through the dispatcher."""
        self._full = full
        for tensor in self.tensors.values():
            is_usable = full is not None and full.device == tensor.device
            tensor.take_data(full if is_usable else placeholder(tensor.shape, tensor.dtype, tensor.device))

    def read(self, *, to_write: bool = False) -> Tensor:
        """Returns the full tensor, or raises if the other ranks do not ask for it too."""
        if self.full is not None:
            return self.full
        self.require_ranks("Reading")
        with torch.inference_mode(False), torch.no_grad():
            return self.layout.join(self.local)

    def require_ranks(self, use: str, layout: Layout | None = None) -> None:
        """Other tensor-parallel groups may be elsewhere in their step, and count only if they hold a shard."""
        among = self.ranks.tensor if (layout or self.layout).groups == (self.ranks.tensor,) else None
        self.ranks.barrier(f"{use} {self.name}, which is sharded,", ADVICE, among=among)

    def write(self, full: Tensor) -> None:
        if self.full is None:
            self.local.copy_(self.cut(full))
            self.note_change()
        elif self.full is not full:
            self.full.copy_(full)

    def cut(self, full: Tensor) -> Tensor:
        return self.layout.cut(full)

    def note_change(self) -> None:
        """Is called after a write to `local`."""

    def derived(self, local: Tensor) -> "Shard":
        """Returns the shard of an element-wise operator's result."""
        shard = Shard(local, self.layout, self.name, self.ranks, self.copies)
        if self.copies is not None:
            self.copies.add(shard)
        return shard


class DerivedShards:
    """Tracks what user code computes from sharded weights and keeps, such as a moving average."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._serial = ranks, count()
        self._alive: WeakValueDictionary[int, Shard] = WeakValueDictionary()

    def add(self, shard: Shard) -> None:
        self._alive[next(self._serial)] = shard

    def gather(self, keep: Callable[[Tensor], Tensor]) -> list[Shard]:
        """Gives its full tensor to each copy that all ranks have made. Every rank must call it."""
        if self._alive:
            gc.collect()  # ranks collect at different times
        shards = [shard for shard in self._alive.values() if shard.full is None]
        kinds = [(shard.name, shard.local.dtype) for shard in shards]
        counts = self._ranks.gather(Counter(kinds))
        common = [shard for shard, kind in zip(shards, kinds, strict=True) if len({one[kind] for one in counts}) == 1]
        for shard in sorted(common, key=lambda shard: shard.name):
            shard.hold(keep(shard.layout.join(shard.local)))
        return common

    @contextmanager
    def gathered(self, keep: Callable[[Tensor], Tensor] = Tensor.detach) -> Iterator[None]:
        shards = self.gather(keep)
        try:
            yield
        finally:
            for shard in shards:
                full = shard.full
                assert full is not None
                shard.hold(None)
                with torch.inference_mode(shard.local.is_inference()):
                    shard.write(full)
