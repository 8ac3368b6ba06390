"""Lowers the memory of an update on one device that has nowhere to offload to."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.autograd.graph import weights_reached_by
from lightning_memopt.errors import PlanningError
from lightning_memopt.optim.chunked_step import ChunkedStep, StatePlacement
from lightning_memopt.optim.freed_gradient import free_gradients
from lightning_memopt.optim.hooks import around_update
from lightning_memopt.optim.parameters import weights_of


class OptimizerInBackward(StatePlacement):
    """Serves an optimizer that treats its tensors apart."""

    def __init__(self, optimizer: Optimizer, device: torch.device, error: Callable[[], Exception]) -> None:
        """`error` is for whoever reads a gradient that has been freed."""
        self._optimizer, self._update, self._error = optimizer, ChunkedStep(optimizer, device, self), error
        self.is_chunked = False
        self.frees_gradients = False  # each as soon as its weight is updated
        self.freed = 0  # bytes, in the latest backward pass

    def installed(self) -> AbstractContextManager[None]:
        """Within this context the optimizer updates a few weights at a time, while it `is_chunked`."""
        return around_update(self._optimizer, lambda: self._update.instead() if self.is_chunked else nullcontext())

    def after_weights(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        if self.frees_gradients:
            free_gradients(weights, self._error)

    @contextmanager
    def during_backward(self, loss: Tensor, blocks: Sequence[nn.Module], is_due: Callable[[], bool]) -> Iterator[None]:
        """Within this context the blocks that the backward pass has left are updated, whenever that `is_due`.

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
            if ready and is_due():
                self.frees_gradients, self.freed = True, self.freed + sum(each.nbytes for each in ready)
                self._update.update(ready)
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
