"""Groups weights into buckets, each of which takes one collective to reduce or to gather."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt.parallel.mesh import Group

Tensors = dict[nn.Parameter, Tensor]

BUCKET_BYTES = 1 << 24  # unless one weight is larger


class Bucket(Protocol):
    weights: list[nn.Parameter]

    def start_reduction(self, gradients: Tensors, earlier: Tensors, *, is_last: bool) -> None:
        """Begins to average this rank's full `gradients`, which it empties, and to add them to `earlier` ones.

        Only one that `is_last` before the update need cover all groups.
        """

    def reduced(self) -> Tensors:
        """Returns what `.grad` should be for the weights of the latest reduction."""


def in_buckets(weights: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Frozen weights go apart from the others, so that stage 2 never sends them."""
    filling: dict[Any, list[nn.Parameter]] = {}
    for weight in weights:
        bucket = filling.setdefault((weight.dtype, weight.requires_grad), [])
        if bucket and sum(member.nbytes for member in bucket) + weight.nbytes > BUCKET_BYTES:
            yield bucket.copy()
            bucket.clear()
        bucket.append(weight)
    yield from filling.values()


class ReplicatedBucket:
    """Leaves the full mean gradient on every rank, as DDP does."""

    def __init__(self, weights: Sequence[nn.Parameter], group: Group) -> None:
        self.weights, self._group = list(weights), group
        self._results: Tensors = {}
        self._earlier: Tensors = {}
        self._waits: list[Callable[[], Any]] = []

    def start_reduction(self, gradients: Tensors, earlier: Tensors, *, is_last: bool) -> None:
        self._earlier = earlier
        if len(gradients) == 1:
            [(weight, gradient)] = gradients.items()
            self._results[weight] = sent = gradient.detach().div_(self._group.size)
        else:
            sizes = [gradient.numel() for gradient in gradients.values()]
            sent = next(iter(gradients.values())).new_empty(sum(sizes))
            for (weight, gradient), flat in zip(gradients.items(), sent.split(sizes), strict=True):
                strides = torch.empty_like(gradient, device="meta").stride()
                self._results[weight] = flat.as_strided(gradient.shape, strides)
                torch.div(gradient.detach(), self._group.size, out=self._results[weight])
        gradients.clear()
        if self._group.size > 1:
            self._waits.append(dist.all_reduce(sent, group=self._group.process_group, async_op=True).wait)

    def reduced(self) -> Tensors:
        while self._waits:
            self._waits.pop()()
        results, earlier, self._results, self._earlier = self._results, self._earlier, {}, {}
        return {
            weight: result.add_(earlier[weight]) if weight in earlier else result for weight, result in results.items()
        }
