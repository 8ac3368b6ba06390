"""Averages gradients over the ranks while the backward pass runs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import TensorWithoutData
from lightning_memopt.autograd.graph import weights_reached_by
from lightning_memopt.parallel.mesh import Mesh
from lightning_memopt.parallel.sharded_parameter import own_data, own_grad, set_own_grad
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded
from lightning_memopt.parallel.zero.torch.buckets import Bucket, Tensors


class Reducer:
    """Ranks first agree on the weights that any of them has a gradient for, so each may use different ones.

    As under DDP, only a backward pass within `reducing` is averaged. Any other leaves this rank's own gradients in
    `.grad`, which the next reduction includes.
    """

    def __init__(self, mesh: Mesh, before_collective: Callable[..., None], finish: Callable[[], None]) -> None:
        self.sparse: set[nn.Parameter] = set()
        self._mesh, self._before_collective, self._finish = mesh, before_collective, finish
        self._is_last = True
        self._within_group: set[nn.Parameter] = set()  # those whose gradient has not crossed the groups yet
        self._delays: dict[Bucket, int] = {}  # how many gradients came before the bucket's last, in the latest pass
        self._watched: dict[nn.Parameter, tuple[Any, Any]] = {}

    @contextmanager
    def reducing(self, loss: Tensor, buckets: Sequence[Bucket], *, is_last: bool) -> Iterator[None]:
        """`buckets` are in the order of the model's modules. The pass `is_last` if an update follows it."""
        self._is_last, weights = is_last, [weight for bucket in buckets for weight in bucket.weights]
        results: Tensors = {weight: gradient for weight in weights if is_sharded(gradient := own_grad(weight))}
        for weight in weights:
            set_own_grad(weight, None if weight in results else _ordinary(own_grad(weight)))
        awaited = weights_reached_by(loss).intersection(weights)
        queue = self._agree_on(awaited | (self._within_group & results.keys() if is_last else set()), buckets)
        started: list[Bucket] = []
        bucket_of, total = {weight: bucket for bucket in buckets for weight in bucket.weights}, len(awaited)

        def on_gradient(weight: nn.Parameter) -> None:
            awaited.discard(weight)
            self._delays[bucket_of[weight]] = total - len(awaited)
            while queue and awaited.isdisjoint(queue[0][1]):
                started.append(self._start(*queue.popleft(), results))

        with ExitStack() as hooks:
            for weight in awaited:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(on_gradient))
            yield
        self._collect(started + [self._start(*each, results) for each in queue], results)
        # What the graph did not show: a reentrant checkpoint's weights, and gradients of earlier passes.
        rest = self._agree_on({weight for weight in weights if own_grad(weight) is not None}, buckets)
        self._collect([self._start(*each, results) for each in rest], results)
        self._within_group = set() if is_last or self._mesh.replicate.size == 1 else set(results)
        for weight, gradient in results.items():
            self.publish(weight, gradient)

    def publish(self, weight: nn.Parameter, gradient: Tensor) -> None:
        set_own_grad(weight, gradient)
        if isinstance(gradient, ShardedTensor) and weight.requires_grad:
            self._watch(weight)

    def close(self) -> None:
        for _, hook in self._watched.values():
            hook.remove()
        self._watched.clear()
        self._delays.clear()

    def _agree_on(self, own: set[nn.Parameter], buckets: Sequence[Bucket]) -> deque[tuple[Bucket, list[nn.Parameter]]]:
        """Returns the buckets to reduce, each with its weights that any rank has, in the order in which to do so."""
        self._before_collective()
        weights = [weight for bucket in buckets for weight in bucket.weights]
        numbers = (self._mesh.data if self._is_last else self._mesh.shard).highest(
            [*(self._delays.get(each, 0) for each in buckets), *(each in own for each in weights)]
        )
        delays = dict(zip(buckets, numbers, strict=False))
        used = {weight for weight, is_used in zip(weights, numbers[len(buckets) :], strict=True) if is_used}
        ordered = sorted(buckets, key=lambda bucket: -delays[bucket])[::-1]  # at first, the last module first
        pairs = ((bucket, [weight for weight in bucket.weights if weight in used]) for bucket in ordered)
        return deque(pair for pair in pairs if pair[1])

    def _start(self, bucket: Bucket, weights: list[nn.Parameter], results: Tensors) -> Bucket:
        gradients = {weight: self._take(weight) for weight in weights}
        self._before_collective(weights)
        earlier = {weight: results.pop(weight) for weight in weights if weight in results}
        bucket.start_reduction(gradients, earlier, is_last=self._is_last)
        return bucket

    def _collect(self, buckets: list[Bucket], results: Tensors) -> None:
        if buckets:
            self._finish()
        for bucket in buckets:
            results.update(bucket.reduced())

    def _take(self, weight: nn.Parameter) -> Tensor:
        if (gradient := own_grad(weight)) is not None:
            set_own_grad(weight, None)
            return gradient
        zeros = torch.zeros_like(own_data(weight))
        return zeros.to_sparse(1) if weight in self.sparse else zeros

    def _watch(self, weight: nn.Parameter) -> None:
        """Lets a backward pass outside `reducing` add to a sharded gradient."""

        def make_local(_: Any) -> None:
            if is_sharded(gradient := own_grad(weight)):
                # The mean over the ranks of these is the sharded gradient again.
                layout = gradient.shard.layout
                own = torch.zeros(layout.shape, dtype=gradient.dtype, device=gradient.device)
                layout.cut(own).copy_(gradient.shard.local).mul_(layout.ranks)
                set_own_grad(weight, own)

        with TensorWithoutData.without_torch_function(), torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(weight).node
        if self._watched.get(weight, (None,))[0] is not node:
            self._watched[weight] = node, node.register_prehook(make_local)


def _ordinary(gradient: Tensor | None) -> Tensor | None:
    """A user may have assigned a view of a sharded tensor."""
    return gradient.full_tensor() if isinstance(gradient, ShardedTensor) else gradient
