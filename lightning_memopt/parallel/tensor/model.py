"""A model for the length of one tensor-parallel run. Its modules, names and parameter objects stay the same."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.backends import mha

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.block import BlockSetup
from lightning_memopt.blocks.policy import Gathering
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.parallel.layout import TensorCut
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.placements import Keep, holding, resize
from lightning_memopt.parallel.shard import ADVICE
from lightning_memopt.parallel.tensor import operators
from lightning_memopt.parallel.tensor.layers import SharedWeights, SplitLayer
from lightning_memopt.parallel.tensor.plan import make_plan
from lightning_memopt.parallel.tensor.plan_check import PlanCheck, Views
from lightning_memopt.parallel.tensor.random import RandomStreams
from lightning_memopt.parallel.tensor.replicas import GradientCheck, common_values
from lightning_memopt.parallel.tensor.rules import Rule
from lightning_memopt.parallel.tensor.vocabulary import VocabularyWeight
from lightning_memopt.parallel.zero.interface import Job


@contextmanager
def as_one_rank(model: nn.Module, globs: Mapping[str, Rule] | None, size: int, *, even: bool) -> Iterator[None]:
    """Gives a model on the meta device the shapes and layers that it has on one of `size` ranks.

    Only an `even` one can be traced. It keeps its vocabulary whole.
    """
    plan, group = make_plan(model, globs, size), Group(range(size), size - 1)
    splits = {weight: split for weight, split in plan.splits.items() if not (even and weight in plan.vocabularies)}
    with ExitStack() as stack:
        for module, rule in plan.layers.items():
            stack.enter_context(SplitLayer(module, rule, -1, size).installed())
        for (module, name), count in plan.counts.items():
            stack.enter_context(attributes(module, **{name: count // size}))
        stack.enter_context(holding({weight: weight.data for weight in splits}))  # undoes the split
        for weight, split in splits.items():
            resize(weight, TensorCut(weight.shape, split, group, weight.device).cut(weight.data))
        yield


def _unsharded(_: nn.Module) -> AbstractContextManager[None]:
    return nullcontext()


class SplitModel:
    """Build it, and call each method, on every rank."""

    def __init__(self, job: Job, globs: Mapping[str, Rule] | None, keep: Keep, *, even: bool) -> None:
        """`keep` places this rank's part of a weight."""
        model, ranks, group = job.model, job.ranks, job.ranks.tensor
        with ranks.failing_together():
            self._plan = make_plan(model, globs, group.size, even=even)
        self.streams = RandomStreams(job.device, group.rank)
        self._model, self._placements, self._ranks = model, job.placements, ranks
        self.is_gathered = self._is_in_step = False
        self._changes = ExitStack()
        for tensor, value in common_values(model, ranks, job.device, self._plan.splits):
            if split := self._plan.splits.get(tensor):
                job.placements.split(
                    tensor, split, value, keep if is_on_file(tensor) else partial(Tensor.to, device=tensor.device)
                )
            elif value.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(value)
        self._check = GradientCheck(job, set().union(*self._plan.shared.values()))
        self._changes.callback(self._check.close)
        self._handle = self._changes.enter_context(operators.registered(group, self.streams, self._check.note_share))
        layers = [SplitLayer(*each, self._handle, group.size, self._running) for each in self._plan.layers.items()]
        users = [SharedWeights(user, each, self._handle) for user, each in self._plan.shared.items() if user]
        self._stand_ins: list[SplitLayer | SharedWeights] = [*layers, *users]
        for stand_in in self._stand_ins:
            self._changes.enter_context(stand_in.installed())
        # PyTorch's fused path for its own Transformer layers reads their weights, and does not call them.
        self._changes.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for (module, name), count in self._plan.counts.items():
            self._changes.enter_context(attributes(module, **{name: count // group.size}))
        self._sharding: Gathering = _unsharded
        self._plan_check = PlanCheck(job, layers, self._comparing)
        self._changes.enter_context(self._plan_check.installed())
        for weight in model.parameters():
            if weight in self._plan.shared[None]:
                self._sum_gradient_of(weight)

    def wrap(self, setup: BlockSetup) -> BlockSetup:
        """From now on the user's code sees full weights. Returns the setup under which blocks see their parts."""
        sharding = self._sharding = setup.gathering or _unsharded

        @contextmanager
        def gathering(block: nn.Module) -> Iterator[None]:
            with self._running(block), sharding(block):
                yield

        for shard in self._placements.wrap(dict.fromkeys(self._plan.vocabularies, VocabularyWeight)).values():
            if isinstance(shard, VocabularyWeight):
                shard.handle, shard.require_group = self._handle, self._require_group
        return replace(setup, gathering=gathering, examine=self._plan_check.examine)

    def close(self, keep: Callable[[], Keep], *, in_step: bool) -> None:
        """Leaves an ordinary model, unless the ranks are no longer `in_step` and so cannot exchange their parts."""
        self.streams.forget()
        self._changes.close()
        if in_step:
            self._placements.make_whole(keep())

    @contextmanager
    def gathered(self, keep: Keep) -> Iterator[None]:
        """Within this context it is the ordinary model, which a rank can run by itself."""
        with ExitStack() as stack:
            if not self.is_gathered:
                self._ranks.barrier("Under tensor_parallel, `gathered_weights()`")
                stack.enter_context(self._placements.gathered(keep))
                stack.enter_context(attributes(self, is_gathered=True))
                for stand_in in self._stand_ins:
                    stack.enter_context(attributes(stand_in, is_split=False))
                stack.enter_context(self._unsplit_counts())
            yield

    @contextmanager
    def _unsplit_counts(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (module, name), count in self._plan.counts.items():
                stack.enter_context(attributes(module, **{name: count}))
            yield

    @contextmanager
    def _comparing(self, module: nn.Module) -> Iterator[Views]:
        self._require_group()
        with self.stepping(), self._sharding(module):
            yield Views(self._unsplit_counts, partial(self._running, module))

    def _running(self, module: nn.Module) -> AbstractContextManager[None]:
        self._require_group()
        return self._placements.local(each for each in module.parameters() if each not in self._plan.vocabularies)

    def stepping(self) -> AbstractContextManager[None]:
        """Says that the whole group runs the code within."""
        return attributes(self, _is_in_step=True)

    def _require_group(self) -> None:
        if not (self._is_in_step or self.is_gathered):
            self._ranks.barrier("Running a model that tensor parallelism has split", ADVICE, among=self._ranks.tensor)

    def after_backward(self, loss: Tensor) -> None:
        self.streams.use_shared()  # a recompute may stop between a column and its row
        self._check.after_backward(loss)

    def _sum_gradient_of(self, weight: nn.Parameter) -> None:
        is_trained = weight.requires_grad
        weight.requires_grad_()  # a frozen weight takes no hook, and may be unfrozen during the run
        hook = weight.register_hook(lambda gradient: operators.all_reduce(gradient, self._handle))
        self._changes.enter_context(hook)
        weight.requires_grad_(is_trained)
