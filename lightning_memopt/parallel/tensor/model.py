"""A model for the length of one tensor-parallel run. Its modules, names and parameter objects stay the same."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_memopt._scoped import attributes
from lightning_memopt.parallel.layout import holding
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.tensor import operators
from lightning_memopt.parallel.tensor.layers import SplitLayer
from lightning_memopt.parallel.tensor.plan import make_plan
from lightning_memopt.parallel.tensor.random import RandomStreams
from lightning_memopt.parallel.tensor.replicas import broadcast_model
from lightning_memopt.parallel.tensor.rules import Rule
from lightning_memopt.parallel.tensor.weights import Splits


@contextmanager
def as_one_rank(model: nn.Module, globs: Mapping[str, Rule] | None, size: int) -> Iterator[None]:
    """Gives a model on the meta device the shapes and layers that it has on one of `size` ranks, for a trace."""
    plan = make_plan(model, globs, size)
    with ExitStack() as stack:
        for module, rule in plan.layers.items():
            stack.enter_context(SplitLayer(module, rule, -1, size).installed())
        for (module, name), count in plan.counts.items():
            stack.enter_context(attributes(module, **{name: count // size}))
        stack.enter_context(holding({weight: weight.data for weight in plan.splits}))  # undoes the split
        Splits(Group(range(size), 0), torch.device("meta")).split(plan.splits)
        yield


class SplitModel:
    """Build it, and call each method, on every rank."""

    def __init__(
        self, model: nn.Module, globs: Mapping[str, Rule] | None, splits: Splits, ranks: Ranks, device: torch.device
    ) -> None:
        group = ranks.tensor
        with ranks.failing_together():
            self._plan = make_plan(model, globs, group.size)
        self.streams = RandomStreams(device, group.rank)
        self._splits, self._ranks, self._device = splits, ranks, device
        self.is_gathered = False
        self._changes = ExitStack()
        broadcast_model(model, ranks, device)
        splits.split(self._plan.splits)
        self._handle = self._changes.enter_context(operators.registered(group, self.streams))
        self._layers = [
            SplitLayer(module, rule, self._handle, group.size) for module, rule in self._plan.layers.items()
        ]
        for layer in self._layers:
            self._changes.enter_context(layer.installed())
        for (module, name), count in self._plan.counts.items():
            self._changes.enter_context(attributes(module, **{name: count // group.size}))
        for weight in self._plan.shared:
            self._sum_gradient_of(weight)

    def close(self, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless the ranks are no longer `in_step` and so cannot exchange their parts."""
        self.streams.forget()
        self._changes.close()
        if in_step:
            self._splits.make_whole()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Within this context it is the ordinary model, which a rank can run by itself."""
        with ExitStack() as stack:
            if not self.is_gathered:
                self._ranks.barrier("Under tensor_parallel, `gathered_weights()`")
                stack.enter_context(self._splits.gathered())
                stack.enter_context(attributes(self, is_gathered=True))
                for layer in self._layers:
                    stack.enter_context(attributes(layer, is_split=False))
                for (module, name), count in self._plan.counts.items():
                    stack.enter_context(attributes(module, **{name: count}))
            yield

    def grad_norm(self, weights: Iterable[Tensor]) -> Tensor:
        """Of gradients that the data-parallel ranks have reduced. A whole weight counts once."""
        counted = [weight.grad for weight in weights if weight.grad is not None and not self._splits.is_copy(weight)]
        square = nn.utils.get_total_norm(counted).to(self._device, torch.float64).square()
        return operators.all_reduce(square.detach(), self._handle).sqrt().float()

    def _sum_gradient_of(self, weight: nn.Parameter) -> None:
        is_trained = weight.requires_grad
        weight.requires_grad_()  # a frozen weight takes no hook, and may be unfrozen during the run
        hook = weight.register_hook(lambda gradient: operators.all_reduce(gradient, self._handle))
        self._changes.enter_context(hook)
        weight.requires_grad_(is_trained)
