"""Defines the collectives that pass activations between the ranks of a tensor-parallel group.

Each is an operator whose result the next layer reads, so a captured graph keeps it, and keeps it in its place.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.library import custom_op

from lightning_memopt.blocks.parity import TENSOR_PARALLEL
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.tensor.random import RandomStreams

# An operator's arguments can only be tensors and numbers.
_handles = itertools.count()
_groups: dict[int, Group] = {}
_streams: dict[int, RandomStreams] = {}
_watchers: dict[int, Callable[[Tensor, Tensor], None]] = {}


@contextmanager
def registered(group: Group, streams: RandomStreams, watcher: Callable[[Tensor, Tensor], None]) -> Iterator[int]:
    """Yields the `handle` that the operators take. `watcher` sees each share of a weight's gradient, and their sum."""
    handle = next(_handles)
    _groups[handle], _streams[handle], _watchers[handle] = group, streams, watcher
    try:
        yield handle
    finally:
        del _groups[handle], _streams[handle], _watchers[handle]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@custom_op(f"{TENSOR_PARALLEL}::all_reduce", mutates_args=())
def all_reduce(tensor: Tensor, handle: int) -> Tensor:
    """Returns the sum over the group."""
    result = _copy(tensor)
    dist.all_reduce(result, group=_groups[handle].process_group)
    return result


@custom_op(f"{TENSOR_PARALLEL}::share", mutates_args=())
def share(weight: Tensor, handle: int) -> Tensor:
    """Returns a copy of a replicated weight for use on split features. Its gradient is summed over the group."""
    return _copy(weight)


@custom_op(f"{TENSOR_PARALLEL}::sum_shares", mutates_args=())
def sum_shares(gradient: Tensor, handle: int) -> Tensor:
    _watchers[handle](gradient, total := all_reduce(gradient, handle))
    return total


@custom_op(f"{TENSOR_PARALLEL}::begin_split", mutates_args=())
def begin_split(tensor: Tensor, handle: int) -> Tensor:
    """Returns a copy of the tensor, and switches to this rank's own random stream."""
    _streams[handle].use_own()
    return _copy(tensor)


@custom_op(f"{TENSOR_PARALLEL}::pause_split", mutates_args=())
def pause_split(tensor: Tensor, handle: int) -> Tensor:
    """Returns a copy of the tensor, and switches to the shared random stream."""
    _streams[handle].use_shared()
    return _copy(tensor)


@custom_op(f"{TENSOR_PARALLEL}::end_split", mutates_args=())
def end_split(tensor: Tensor, handle: int) -> Tensor:
    """Returns the sum over the group, and switches to the shared random stream."""
    _streams[handle].use_shared()
    return all_reduce(tensor, handle)


@custom_op(f"{TENSOR_PARALLEL}::gather", mutates_args=())
def gather(tensor: Tensor, handle: int, size: int) -> Tensor:
    """Returns the full tensor, with every rank's shard of the features side by side."""
    shards = [tensor.new_empty(tensor.shape) for _ in range(size)]
    dist.all_gather(shards, tensor.contiguous(), group=_groups[handle].process_group)
    return torch.cat(shards, -1)


@custom_op(f"{TENSOR_PARALLEL}::scatter", mutates_args=())
def scatter(tensor: Tensor, handle: int, size: int) -> Tensor:
    """Returns this rank's shard of the features."""
    return _copy(tensor.chunk(size, -1)[_groups[handle].rank])


def _keep_group(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.group = inputs[1:]


for _operator in (all_reduce, share, sum_shares, begin_split, pause_split, end_split):
    _operator.register_fake(lambda tensor, handle: tensor.new_empty(tensor.shape))
for _operator in (begin_split, pause_split):
    _operator.register_autograd(lambda ctx, gradient: (gradient, None))
for _operator in (all_reduce, sum_shares, end_split):  # only a second derivative sums here
    _operator.register_autograd(
        lambda ctx, gradient: (SumGradient.apply(gradient, *ctx.group), None), setup_context=_keep_group
    )
share.register_autograd(lambda ctx, gradient: (sum_shares(gradient, *ctx.group), None), setup_context=_keep_group)
gather.register_fake(lambda tensor, handle, size: tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] * size))
scatter.register_fake(lambda tensor, handle, size: tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] // size))
gather.register_autograd(lambda ctx, gradient: (scatter(gradient, *ctx.group), None, None), setup_context=_keep_group)
scatter.register_autograd(lambda ctx, gradient: (gather(gradient, *ctx.group), None, None), setup_context=_keep_group)


class SumGradient(torch.autograd.Function):
    """Passes on a replicated tensor and all-reduces its gradient. A custom operator would have to copy it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, handle: int) -> Tensor:
        ctx.handle = handle
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, ctx.handle), None
