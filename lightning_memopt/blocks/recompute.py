"""Runs a block again in the backward pass instead of keeping its activations."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    after_backward,
    all_collectives_issued,
    is_graph_retained,
    running_backward,
    tensors_in,
    version_of,
)
from lightning_memopt.blocks.forward import Forward
from lightning_memopt.blocks.replay import OTHER_VALUES, Call, Mismatch
from lightning_memopt.blocks.revision import Usage
from lightning_memopt.blocks.saved import count_as_saved
from lightning_memopt.blocks.snapshot import Snapshot
from lightning_memopt.errors import RecomputeError

_PROOFS = 3  # calls in which a budget's choice is replayed at once, while the activations can still be kept


class Recompute:
    """Recomputes one block. If a budget chose that and it cannot be done, the activations are kept instead."""

    def __init__(
        self,
        name: str,
        block: nn.Module,
        *,
        is_planned: bool,
        least_bytes: int = 0,
        is_urgent: Callable[[], bool] = bool,
    ) -> None:
        """`is_urgent` tells whether a replay must be checked before its gradients count, even if the host must wait."""
        self.obstacle: str | None = None
        self.has_dropped = False
        self.usage: Usage | None = None  # is added to while someone wants it
        self._least_bytes = least_bytes  # a call that saves less keeps it
        self._name, self._block, self._is_planned = name, block, is_planned
        self._is_urgent = is_urgent
        self._calls = 0
        self._written: dict[int, Tensor] = {}  # the weights and large tensors that the forward writes to
        self._finished: weakref.WeakSet[_Dropped] = weakref.WeakSet()

    def __call__(
        self,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        keep_costly: bool = False,
        is_compiled: bool = False,
        is_optional: bool = False,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Any:
        """Returns `forward(*args, **kwargs)`, keeping only the arguments for the backward pass.

        With `keep_costly` the results of matrix products, convolutions and attention are kept too. The caller is
        within `context`, and so is the replay. A call that `is_optional` may be recomputed on this rank alone, in
        code that was not written with that in mind.
        """
        collectives = all_collectives_issued() if is_optional else []
        weights = [weight for weight in self._block.parameters() if id(weight) not in self._written]
        # A write through `.data` shows only in the values, which are too costly to compare each time.
        suspects = [] if self._calls or is_compiled else weights
        snapshot = Snapshot(self._block, args, kwargs, written=[*self._written.values(), *suspects])
        if snapshot.obstacle:
            self.refuse(snapshot.obstacle)
            return forward(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        versions = {id(tensor): version_of(tensor) for tensor in (*inputs, *weights)}
        call = Call(forward, self._block, snapshot, context)
        try:
            # A compiled graph applies the effects of its hooks after its last saved tensor, where a replay has ended.
            output = call.run(args, kwargs, keep_costly=keep_costly, watch_hooks=not is_compiled)
            self._calls += 1
            self._written |= {id(weight): weight for weight in snapshot.forget_constants(suspects)}
            written = [weight for weight in weights if version_of(weight) != versions[id(weight)]]
            missed = [each for each in (*written, *snapshot.written_beyond()) if id(each) not in self._written]
            if any(version_of(tensor) != versions[id(tensor)] for tensor in inputs):
                self.refuse("it overwrites one of its inputs")
            elif collectives and collectives != all_collectives_issued():
                self.refuse("it communicates with other ranks")
            elif missed:  # this call keeps its activations, and the next one copies these too
                self._written |= {id(tensor): tensor for tensor in missed if tensor.grad_fn is None}
            elif not self._is_too_small(call, inputs):
                call.prepare(args, kwargs, output, copy_inputs=is_optional)
                self._drop(call)
            call.keep()
            return output
        finally:
            call.keep(with_hooks=False)  # after an error, which may have come from those hooks

    def begin_step(self) -> None:
        """A logged result holds on to its call, and through that call's snapshot to the one before, and so on."""
        for dropped in self._finished:
            dropped.call = None
        self._finished.clear()

    def refuse(self, reason: str) -> None:
        if not self._is_planned:
            raise self.error(reason)
        self.obstacle = reason

    def error(self, reason: str) -> RecomputeError:
        budget = (
            "" if self._is_planned else "leave `recompute` unset and give a `memory_budget`, which plans around it; "
        )
        return RecomputeError(
            f"Block {self._name} cannot be recomputed, as {reason}, so its gradients would be wrong. Make its forward "
            "depend only on its arguments, its attributes and seeded random generators; or leave it out of `layers`; "
            f'or {budget}{"or " * bool(budget)}set recompute="off".'
        )

    def _on_mismatch(self, reason: str) -> RecomputeError:
        if self._is_planned:  # for a budget, which may be able to run the step again
            self.obstacle = reason
        return self.error(reason)

    def _is_too_small(self, call: Call, inputs: list[Tensor]) -> bool:
        count = call.droppable_bytes(inputs) if self.usage or self._least_bytes else 0
        if self.usage and count >= self._least_bytes:
            self.usage.add(count)
        return count < self._least_bytes

    def _drop(self, call: Call) -> None:
        if self._is_planned and self._calls <= _PROOFS:
            costly, call.costly = call.costly, None
            try:
                call.replay()
            except Mismatch as mismatch:
                return self.refuse(str(mismatch))
            call.costly = costly
        self.has_dropped = True
        call.drop(_Dropped(call, self._on_mismatch, self._is_urgent, self._finished))
        count_as_saved(call.costly.tensors() if call.costly else ())


class _Dropped:
    """Brings back the activations of one call, once for each backward pass, of which `retain_graph` allows several."""

    def __init__(
        self,
        call: Call,
        error: Callable[[str], RecomputeError],
        is_urgent: Callable[[], bool],
        finished: weakref.WeakSet[Any],
    ) -> None:
        self.call: Call | None = call
        self._error, self._is_urgent, self._finished = error, is_urgent, finished

    def __call__(self) -> None:
        if self.call is None:
            raise self._error("a backward pass needs it again in a later step, without `retain_graph=True`")
        is_in_backward = running_backward() is not None
        try:
            tensors, verdict = self.call.replay(may_defer=is_in_backward and not self._is_urgent())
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
