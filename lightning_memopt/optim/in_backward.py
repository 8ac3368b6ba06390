"""Lowers the memory of an update on one device that has nowhere to offload to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.autograd.graph import weights_reached_by
from lightning_memopt.errors import PlanningError
from lightning_memopt.optim.chunked_step import ChunkedStep, StatePlacement
from lightning_memopt.optim.hooks import around_update
from lightning_memopt.optim.parameters import weights_of


class OptimizerInBackward:
    """Serves an optimizer that treats its tensors apart."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._update = optimizer, ChunkedStep(optimizer, device, StatePlacement())
        self.drops_gradients = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within this context the optimizer updates a few weights at a time."""

        def drop(*_: object) -> None:
            if self.drops_gradients:
                self._optimizer.zero_grad()

        with around_update(self._optimizer, self._update.instead), self._optimizer.register_step_post_hook(drop):
            yield

    @contextmanager
    def during_backward(self, loss: Tensor, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Within this context a block is updated once the backward pass has left it.

        A block that has all its gradients may still be replayed for its input's, so it waits for a later gradient.
        """
        reached = weights_reached_by(loss).intersection(weights_of(self._optimizer))
        users = Counter(weight for block in blocks for weight in block.parameters())
        awaited = {block: {each for each in block.parameters() if each in reached} for block in blocks}
        ready: set[nn.Parameter] = set()
        done: set[nn.Parameter] = set()

        def on_gradient(block: nn.Module, weight: nn.Parameter) -> None:
            if weight in done:
                raise PlanningError(
                    "A weight got a second gradient after its update in the backward pass, as under a reentrant "
                    "checkpoint. Use `use_reentrant=False`, or a larger `memory_budget`."
                )
            if ready:
                self._update.update(ready)
                for each in ready:
                    each.grad = None
                done.update(ready)
                ready.clear()
            awaited[block].discard(weight)
            if not awaited[block]:
                ready.update(each for each in block.parameters() if each in reached and users[each] == 1)

        with ExitStack() as hooks:
            for block, weights in awaited.items():
                for weight in weights:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(on_gradient, block)))
            yield
