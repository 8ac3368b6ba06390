"""Looks tokens up in a matrix whose rows are split over the ranks, and projects onto it, without gathering it.

It acts on the weight and not on a layer, so it serves a head that is tied to the embedding, and any subclass of either.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.parallel.layout import TensorCut
from lightning_memopt.parallel.placements import SplitWeight
from lightning_memopt.parallel.sharded_parameter import shard_of, unwrapped
from lightning_memopt.parallel.tensor.operators import SumGradient, end_split


class VocabularyWeight(SplitWeight):
    handle: int  # of the group, for the operators
    require_group: Callable[[], None]
    is_local_in_backward = False  # no forward sees it unwrapped

    @property
    def rows(self) -> slice:
        """Are those that this rank holds."""
        [(start, count)] = self.tensor_cut.slices(self.tensor_cut.group.rank)
        return slice(start, start + count)

    def part(self) -> Tensor:
        """Returns this rank's rows, through which a gradient reaches the weight."""
        self.require_group()
        with unwrapped([self]):
            return self.weight.clone() if shard_of(self.weight) else self.weight.view_as(self.weight)

    def joined(self, part: Tensor) -> Tensor:
        return self.tensor_cut.join(part)

    def applied(self, function: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        return (self._linear if function is F.linear else self._embedding)(*args, **kwargs)

    def _embedding(self, tokens: Tensor, _: Tensor, padding_idx: int | None, **options: Any) -> Tensor | None:
        if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
            return None
        rows, size = self.rows, self.layout.shape[0]
        # A token outside the vocabulary is left to the first or the last rank, which raises PyTorch's own error.
        is_elsewhere = (tokens < rows.start) & (rows.start > 0) | (tokens >= rows.stop) & (rows.stop < size)
        is_padding_here = padding_idx is not None and rows.start <= padding_idx % size < rows.stop
        padding = padding_idx % size - rows.start if padding_idx is not None and is_padding_here else None
        own = F.embedding((tokens - rows.start).masked_fill(is_elsewhere, 0), self.part(), padding)
        return end_split(own.masked_fill(is_elsewhere[..., None], 0), self.handle)

    def _linear(self, hidden: Tensor, _: Tensor, bias: Tensor | None = None) -> Tensor:
        group, shape = self.tensor_cut.group, torch.Size([*hidden.shape[:-1], self.layout.shape[0]])
        own = F.linear(SumGradient.apply(hidden, self.handle), self.part())
        logits = _Join.apply(own, TensorCut(shape, Split(len(shape) - 1), group, self.tensor_cut.device), self.handle)
        return logits if bias is None else logits + bias.to(logits.dtype)


def vocabulary_shard(weight: Tensor) -> VocabularyWeight | None:
    return shard if isinstance(shard := shard_of(weight), VocabularyWeight) else None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: TensorCut, handle: int) -> Tensor:
        ctx.cut, ctx.handle = cut, handle
        return cut.join(part).detach()  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.cut.cut(SumGradient.apply(gradient, ctx.handle)), None, None
