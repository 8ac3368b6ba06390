"""Runs a block again in the backward pass instead of keeping its activations."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    UnderCompiler,
    after_backward,
    all_collectives_issued,
    is_graph_retained,
    running_backward,
    tensors_in,
    version_of,
)
from lightning_memopt.autograd.saved_tensors import can_hook_saved_tensors, count_as_saved, is_within_checkpoint
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.blocks.huggingface import without_own_checkpointing
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner, Peers, Usage
from lightning_memopt.blocks.recompute.replay import OTHER_VALUES, Mismatch, RecordedCall
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.routing import Args, Forward, Kwargs
from lightning_memopt.errors import RecomputeError

_PROOFS = 3  # calls in which a block that may keep its activations is replayed at once, while they are still there


class FirstRun(NamedTuple):
    """Is a block's first run, which may be made of several calls. Their activations stay until it ends."""

    run: Callable[[Forward, Args, Kwargs], Any]
    finish: Callable[[Any], None]  # takes the result, and drops the activations if it can
    cancel: Callable[[], None]  # keeps them, unless it has finished


class Recompute:
    """Recomputes one block. If that cannot be done it keeps the activations, unless the user has required it."""

    def __init__(
        self,
        name: str,
        block: nn.Module,
        *,
        is_required: bool,
        least_bytes: int = 0,
        context: Callable[[BlockPolicy], AbstractContextManager[Any]] = nullcontext,
        before_run: Callable[[], object] = bool,
        peers: Peers | None = None,
    ) -> None:
        """A call that saves under `least_bytes` keeps them. The first run is within `context`, and so is the replay."""
        self._collectives = partial(all_collectives_issued, peers and peers.process_group)  # peers replay together
        self.obstacle: str | None = None
        self.has_dropped = False
        self._name, self._block, self._is_required, self._least_bytes = name, block, is_required, least_bytes
        self._context, self._before_run = context, before_run
        self._calls = 0
        self._written: dict[int, Tensor] = {}  # the weights that the forward writes to
        self._finished: weakref.WeakSet[_Dropped] = weakref.WeakSet()

    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        if not can_hook_saved_tensors():
            return inner(call, policy)
        eager, args, kwargs, compiled = call

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._before_run()
            return inner(BlockCall(eager, args, kwargs, compiled), policy)

        # An engine's partitioner, or the model's own checkpoint, has decided what is kept.
        is_decided = (policy.recompute == "selective" and compiled) or is_within_checkpoint()
        is_compiled = bool(compiled) or isinstance(eager, UnderCompiler)
        with without_own_checkpointing(self._block):
            first_run = None if is_decided else self.start(forward, args, kwargs, policy, is_compiled=is_compiled)
            if not first_run:
                return forward(*args, **kwargs)
            try:
                first_run.finish(output := first_run.run(forward, args, kwargs))
                return output
            finally:
                first_run.cancel()

    def start(
        self, forward: Forward, args: Args, kwargs: Kwargs, policy: BlockPolicy, *, is_compiled: bool = False
    ) -> FirstRun | None:
        """Begins a first run that `forward(*args, **kwargs)` will repeat, unless it is not to be recomputed."""
        if policy.recompute == "off" or self.obstacle:
            return None
        collectives = self._collectives() if policy.is_optional else []
        weights = [weight for weight in self._block.parameters() if id(weight) not in self._written]
        # A write through `.data` shows only in the values, which are too costly to compare each time.
        suspects = [] if self._calls or is_compiled else weights
        snapshot = Snapshot(self._block, args, kwargs, written=[*self._written.values(), *suspects], is_checked=True)
        if snapshot.obstacle:
            self.refuse(snapshot.obstacle, policy)
            return None
        inputs, context = tensors_in((args, kwargs)), partial(self._context, policy)
        versions = {id(tensor): version_of(tensor) for tensor in (*inputs, *weights)}
        is_selective = policy.recompute == "selective"
        call = RecordedCall(forward, self._block, snapshot, context, keeps_costly=is_selective, is_compiled=is_compiled)

        def finish(output: Any) -> None:
            self._calls += 1
            changed = snapshot.forget_constants(suspects, may_wait=self._calls == 1)
            self._written |= {id(weight): weight for weight in changed}
            missed = [
                each for each in weights if version_of(each) != versions[id(each)] and id(each) not in self._written
            ]
            if any(version_of(tensor) != versions[id(tensor)] for tensor in inputs):
                self.refuse("it overwrites one of its inputs", policy)
            elif collectives and collectives != self._collectives():
                self.refuse("it communicates with other ranks", policy)
            elif missed or snapshot.written_beyond():  # this call keeps its activations, and the next one copies these
                self._written |= {id(weight): weight for weight in missed if weight.grad_fn is None}
            elif not (self.obstacle or self._is_too_small(call, inputs, policy.usage)):
                call.prepare(args, kwargs, output, copy_inputs=policy.is_optional)
                self._drop(call, policy)
            call.keep()

        # An error may have come from the saved-tensor hooks around it.
        return FirstRun(call.run, finish, partial(call.keep, with_hooks=False))

    def begin_step(self) -> None:
        """A logged result holds on to its call, and through that call's snapshot to the one before, and so on."""
        for dropped in self._finished:
            dropped.call = None
        self._finished.clear()

    def refuse(self, reason: str, policy: BlockPolicy) -> None:
        if not self._may_keep(policy):
            raise self._error(reason)
        self.obstacle = reason

    def _may_keep(self, policy: BlockPolicy) -> bool:
        return policy.is_optional or not self._is_required

    def _error(self, reason: str) -> RecomputeError:
        budget = "leave `recompute` unset and give a `memory_budget`, which plans around it; or " * self._is_required
        return RecomputeError(
            f"Block {self._name} cannot be recomputed, as {reason}, so its gradients would be wrong. Make its forward "
            "depend only on its arguments, its attributes and seeded random generators; or leave it out of `layers`; "
            f'or {budget}set recompute="off".'
        )

    def _on_mismatch(self, reason: str) -> RecomputeError:
        if not self._is_required:  # a budget may be able to run the step again
            self.obstacle = reason
        return self._error(reason)

    def _is_too_small(self, call: RecordedCall, inputs: list[Tensor], usage: Usage | None) -> bool:
        count = call.droppable_bytes(inputs) if usage or self._least_bytes else 0
        if usage and count >= self._least_bytes:
            usage.add(count)
        return count < self._least_bytes

    def _drop(self, call: RecordedCall, policy: BlockPolicy) -> None:
        if self._may_keep(policy) and self._calls <= _PROOFS:
            costly, call.costly = call.costly, None
            try:
                call.replay()
            except Mismatch as mismatch:
                return self.refuse(str(mismatch), policy)
            call.costly = costly
        self.has_dropped = True
        call.drop(_Dropped(call, self._on_mismatch, policy.guard, self._finished))
        count_as_saved(call.costly.tensors() if call.costly else ())


class _Dropped:
    """Brings back the activations of one call, once for each backward pass, of which `retain_graph` allows several."""

    def __init__(
        self,
        call: RecordedCall,
        error: Callable[[str], RecomputeError],
        guard: MemoryGuard | None,
        finished: weakref.WeakSet[Any],
    ) -> None:
        self.call: RecordedCall | None = call
        self._error, self._guard, self._finished = error, guard, finished

    def __call__(self) -> None:
        if self.call is None:
            raise self._error("a backward pass needs it again in a later step, without `retain_graph=True`")
        is_in_backward, is_urgent = running_backward() is not None, self._guard and self._guard.are_gradients_final
        try:
            tensors, verdict = self.call.replay(may_defer=is_in_backward and not is_urgent)
        except Mismatch as mismatch:
            raise self._error(str(mismatch)) from mismatch.__cause__
        if verdict is not None:  # to read it now would stall the GPU at each block
            after_backward(partial(self._read, verdict))
        if is_in_backward and not is_graph_retained():
            self._finished.add(self)
        self.call.refill(tensors)

    def _read(self, verdict: Tensor) -> None:
        if verdict:
            raise self._error(OTHER_VALUES)
