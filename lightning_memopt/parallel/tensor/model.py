"""A model for the length of one tensor-parallel run. Its modules, names and parameter objects stay the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat.ddp import ignored_by_ddp
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.policy import Gathering
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.optim.hooks import around_update
from lightning_memopt.optim.parameters import weight_names
from lightning_memopt.optim.probe import why_not_elementwise
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import ADVICE, DerivedShards
from lightning_memopt.parallel.sharded_parameter import unwrapped
from lightning_memopt.parallel.tensor import operators
from lightning_memopt.parallel.tensor.layers import SplitLayer
from lightning_memopt.parallel.tensor.placements import Placements, holding
from lightning_memopt.parallel.tensor.plan import make_plan
from lightning_memopt.parallel.tensor.random import RandomStreams
from lightning_memopt.parallel.tensor.replicas import GradientCheck, broadcast_model
from lightning_memopt.parallel.tensor.rules import Rule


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
        Placements(Group(range(size), 0), torch.device("meta")).split(plan.splits)
        yield


class SplitModel:
    """Build it, and call each method, on every rank."""

    def __init__(
        self,
        model: nn.Module,
        globs: Mapping[str, Rule] | None,
        placements: Placements,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        group = ranks.tensor
        with ranks.failing_together():
            self._plan = make_plan(model, globs, group.size)
        self.streams = RandomStreams(device, group.rank)
        self._placements, self._ranks, self._device = placements, ranks, device
        self.is_gathered = self._is_in_step = False
        self._model = model
        self._check: GradientCheck | None = None
        self._changes = ExitStack()
        broadcast_model(model, ranks, device, self._plan.splits)
        placements.split(self._plan.splits)
        self._handle = self._changes.enter_context(operators.registered(group, self.streams))
        self._layers = [
            SplitLayer(module, rule, self._handle, group.size, self._require_group)
            for module, rule in self._plan.layers.items()
        ]
        for layer in self._layers:
            self._changes.enter_context(layer.installed())
        for (module, name), count in self._plan.counts.items():
            self._changes.enter_context(attributes(module, **{name: count // group.size}))
        for weight in self._plan.shared:
            self._sum_gradient_of(weight)

    def require_splittable(self, optimizers: Sequence[Optimizer], stepped_on: torch.device) -> None:
        for optimizer in optimizers:
            if reason := why_not_elementwise(optimizer, stepped_on, f"tensor_parallel={self._ranks.tensor.size}"):
                raise ConfigurationError(
                    f"{reason}. Use an element-wise optimizer such as AdamW or SGD, or set tensor_parallel=1."
                )

    def watch(self, optimizers: Sequence[Optimizer], *, is_fitting: bool) -> None:
        """Has the optimizers step the shards, and checks the plan against the first backward pass."""
        self._placements.full_views.optimizers = optimizers
        for optimizer in optimizers:
            self._changes.enter_context(
                around_update(optimizer, partial(self._placements.full_views.local, state=True))
            )
        if is_fitting:
            own = ignored_by_ddp(self._model).not_reduced
            weights = ((name, each) for name, each in self._model.named_parameters() if each not in own)
            replicated = {name: each for name, each in weights if each.requires_grad and not self._placements.of(each)}
            self._check = GradientCheck(replicated, self._ranks)
            self._changes.callback(self._check.close)

    def wrap(self, copies: DerivedShards) -> None:
        """From now on the user's code sees full weights."""
        self._placements.full_views.apply(self._placements.layouts(), weight_names(self._model), self._ranks, copies)

    def close(self, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless the ranks are no longer `in_step` and so cannot exchange their parts."""
        self.streams.forget()
        self._changes.close()
        if in_step:
            self._placements.make_whole()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Within this context it is the ordinary model, which a rank can run by itself."""
        with ExitStack() as stack:
            if not self.is_gathered:
                self._ranks.barrier("Under tensor_parallel, `gathered_weights()`")
                stack.enter_context(self._placements.full_views.local())
                stack.enter_context(self._placements.gathered())
                stack.enter_context(attributes(self, is_gathered=True))
                for layer in self._layers:
                    stack.enter_context(attributes(layer, is_split=False))
                for (module, name), count in self._plan.counts.items():
                    stack.enter_context(attributes(module, **{name: count}))
            yield

    def gathering(self, inner: Gathering | None) -> Gathering:
        """Returns the context for a block to run in, where its layers see their shards."""

        @contextmanager
        def running(block: nn.Module) -> Iterator[None]:
            self._require_group()
            with unwrapped(block.parameters()), inner(block) if inner else nullcontext():
                yield

        return running

    def stepping(self) -> AbstractContextManager[None]:
        """Says that the whole group runs the code within."""
        return attributes(self, _is_in_step=True)

    def _require_group(self) -> None:
        if not (self._is_in_step or self.is_gathered):
            self._ranks.barrier("Running a model that tensor parallelism has split", ADVICE, among=self._ranks.tensor)

    def after_backward(self) -> None:
        self.streams.use_shared()  # a recompute may stop between a column and its row
        check, self._check = self._check, None
        if check:
            check.finish()

    def _sum_gradient_of(self, weight: nn.Parameter) -> None:
        is_trained = weight.requires_grad
        weight.requires_grad_()  # a frozen weight takes no hook, and may be unfrozen during the run
        hook = weight.register_hook(lambda gradient: operators.all_reduce(gradient, self._handle))
        self._changes.enter_context(hook)
        weight.requires_grad_(is_trained)
