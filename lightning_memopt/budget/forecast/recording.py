"""Runs operators on fake tensors, and records what each costs and how long its results live."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from lightning_memopt._compat.torch import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    needs_values_errors,
    running_autograd_node,
    tensors_in,
    written_arguments,
)
from lightning_memopt.budget.forecast.fake_tensors import LARGEST_REAL, FakeTensors
from lightning_memopt.budget.forecast.workspace import true_size, workspace
from lightning_memopt.engine.coverage import flops

aten = torch.ops.aten

_META = torch.device("meta")
_MOST_CALLS = 60_000
_LARGEST_RUN = 1 << 28  # bytes of operands, for an operator that has to run on real tensors


@dataclass(eq=False)
class Buffer:
    """Records a storage that the step made. It lives from operator number `born` until just before `died`."""

    size: int
    shape: tuple[int, ...]
    born: int
    died: int | None = None
    is_random: bool = False


@dataclass(eq=False)
class Call:
    """Records one call of a block. `forward` and `backward` hold the numbers of its operators."""

    block: str
    inputs: list[Buffer]
    nodes: range = range(0)  # the sequence numbers of its part of the autograd graph
    saved: dict[Buffer, None] = field(default_factory=dict)
    forward: list[int] = field(default_factory=list)
    backward: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Saved:
    """Records a buffer that autograd has saved, with the operator numbers at which it is read and let go."""

    buffer: Buffer
    call: Call | None
    read: int | None = None
    released: int | None = None


@dataclass(frozen=True)
class Operation:
    operator: OpOverload
    reads: list[Buffer]
    makes: list[Buffer]
    flops: int
    moved_bytes: int
    call: Call | None
    workspace: int = 0


class Abandoned(BaseException):
    """Says why a trace cannot go on. No `except Exception` of the user's swallows it."""


class Recorder(TorchDispatchMode):
    """Records each operator. Small results of real tensors are computed, and all others are fake tensors."""

    def __init__(self, fakes: FakeTensors, *, guess: bool) -> None:
        """Starts an empty record. `guess` is the answer when the step branches on a fake tensor."""
        super().__init__()
        self.operations: list[Operation] = []
        self.calls: list[Call] = []
        self.running: Call | None = None
        self._fakes, self._guess = fakes.fakes, guess
        self._writable = {id(tensor.untyped_storage()) for tensor in fakes.made}
        self._buffers: dict[int, Buffer] = {}
        self._is_paused, self._calls = False, 0

    def buffers_of(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        storages = [id(tensor.untyped_storage()) for tensor in tensors if _has_storage(tensor)]
        return list(dict.fromkeys(self._buffers[storage] for storage in storages if storage in self._buffers))

    def unrecorded(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._is_paused = True
        try:
            with self._fakes:
                return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(not issubclass(kind, FakeTensor) and kind is not Tensor for kind in types):
            return NotImplemented  # a subclass goes first, and what it does comes back here
        if self._is_paused or operator.namespace == "prim":
            return operator(*args, **kwargs)
        if kwargs.get("device") == _META or any(tensor.is_meta for tensor in tensors_in(args)):
            return operator(*args, **kwargs)
        inputs, written = tensors_in((args, kwargs)), written_arguments(operator, args, kwargs)
        self._calls += 1
        if self._calls > _MOST_CALLS:  # as in a long recurrence, or a loop that generates
            raise Abandoned(f"it has over {_MOST_CALLS:,} operators")
        result = self._run(operator, args, kwargs, inputs, written)
        self._record(operator, args, kwargs, result, inputs, written)
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]) -> Any:
        may_compute = (
            operator.namespace == "aten"  # not a collective
            and not any(isinstance(tensor, FakeTensor) for tensor in inputs)
            and all(id(tensor.untyped_storage()) in self._writable or self.buffers_of([tensor]) for tensor in written)
        )
        if may_compute and (written or operator.is_view or operator is aten.lift_fresh.default):
            return operator(*args, **kwargs)
        try:
            with self._fakes:
                result = operator(*args, **kwargs)
        except needs_values_errors():
            return self._with_guessed_values(operator, args, kwargs)
        except RuntimeError:  # it has no kernel for fake tensors, or one that asks for more than the real one
            if written or operator.namespace != "aten" or sum(tensor.nbytes for tensor in inputs) > _LARGEST_RUN:
                raise
            return self._on_zeros(operator, args, kwargs)
        is_small = all(tensor.numel() <= LARGEST_REAL for tensor in tensors_in(result))
        return operator(*args, **kwargs) if may_compute and is_small else result

    def _with_guessed_values(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator that needs values on guessed ones. A fake mask selects all, which takes the most memory."""
        is_branch = torch.Tag.dynamic_output_shape not in operator.tags

        def guessed(value: Any) -> Any:
            if not isinstance(value, FakeTensor):
                return value
            fill = self._guess if is_branch and value.dtype == torch.bool else 1
            return torch.full((), fill, dtype=value.dtype, device="cpu").expand(value.shape)

        if operator is aten.index.Tensor and isinstance(args[0], FakeTensor):
            positions = [part for index in args[1] for part in _as_positions(guessed(index))]
            return operator(args[0], positions)
        args, kwargs = fx.node.map_aggregate((args, kwargs), guessed)
        return self._without_floats(operator(*args, **kwargs))

    def _on_zeros(self, operator: Any, args: Any, kwargs: Any) -> Any:
        def real(value: Any) -> Any:
            if not isinstance(value, FakeTensor):
                return value
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu").zero_()

        args, kwargs = fx.node.map_aggregate((args, kwargs), real)
        return self._without_floats(operator(*args, **kwargs))

    def _without_floats(self, result: Any) -> Any:
        """Makes fake tensors of the floats that were computed from guesses."""

        def fake(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return self.unrecorded(value.shape, value.stride(), value.dtype) if is_float else value

        return tuple(map(fake, result)) if isinstance(result, tuple) else fake(result)

    def _record(
        self, operator: Any, args: Any, kwargs: Any, result: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> None:
        number, results = len(self.operations), [tensor for tensor in tensors_in(result) if _has_storage(tensor)]
        known = {id(tensor.untyped_storage()) for tensor in inputs if _has_storage(tensor)}
        makes = (
            []
            if operator.is_view or written
            else [self._new_buffer(tensor, known, true_size(operator, args, tensor)) for tensor in results]
        )
        if not any(makes) and not written:
            return
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name():
            for buffer in self.buffers_of(results):
                buffer.is_random = True
        call = self.running or self._call_in_backward()
        if call:
            (call.forward if self.running else call.backward).append(number)
        moved = sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, *results))
        work = flops(operator, args, kwargs, result)
        scratch = workspace(operator, args, [tensor for tensor in inputs if _has_storage(tensor)], results)
        reads = self.buffers_of(inputs)
        self.operations.append(Operation(operator, reads, [*filter(None, makes)], work, moved, call, scratch))

    def _new_buffer(self, tensor: Tensor, known: set[int], size: int) -> Buffer | None:
        storage = tensor.untyped_storage()
        if id(storage) in known or id(storage) in self._buffers:
            return None
        buffer = self._buffers[id(storage)] = Buffer(size, tuple(tensor.shape), len(self.operations))
        weakref.finalize(storage, self._record_free, id(storage))
        return buffer

    def _record_free(self, storage: int) -> None:
        self._buffers.pop(storage).died = len(self.operations)

    def _call_in_backward(self) -> Call | None:
        node = running_autograd_node()
        return None if node is None else next((call for call in self.calls if node in call.nodes), None)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and type(tensor) in (Tensor, FakeTensor, torch.nn.Parameter)


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
