"""Runs a block once in eager PyTorch and once on the engine, and leaves no trace of either run."""

import io
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import OpOverload, TorchDispatchMode, storage_id, tensors_in, written_arguments
from lightning_memopt.autograd.graph import upstream
from lightning_memopt.autograd.saved_tensors import pack_checked, saving_with, unpack_checked
from lightning_memopt.blocks.aliases import Likeness
from lightning_memopt.blocks.outcome import Outcome, leaves
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.routing import Forward
from lightning_memopt.blocks.tf32 import may_round
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.engine.conditions import without_autocast
from lightning_memopt.engine.gradients import is_compiled_as_unused
from lightning_memopt.errors import summary

_ENOUGH_BYTES = 1 << 18  # of the first input. Of a larger batch the leading rows will do
TENSOR_PARALLEL = "memopt_c10d"  # the namespace of its operators. By "c10d" the engine knows to leave them to PyTorch
_CACHE_WRITES = "`_Recorder.writes`"


class _Refused(BaseException):
    """The block is about to do what a parity check could not undo."""


def rows_to_check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    """Returns how many rows of the batch to try, in order. None is all of them."""
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if first is None or first.layout != torch.strided or first.nbytes <= _ENOUGH_BYTES:
        return [None]
    rows = max(2, len(first) * _ENOUGH_BYTES // first.nbytes)  # a size of 1 would have a graph of its own
    return [rows, None] if rows < len(first) else [None]


class ParityCheck:
    """Both runs see other tensors on the same memory as the weights and inputs, so no hook or `.grad` is touched."""

    def __init__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int | None) -> None:
        self._snapshot = Snapshot(block, args, kwargs, with_weights=True)
        self._names = {id(weight): f"`{name}`" for name, weight in block.named_parameters()}
        self._sources: dict[int, tuple[str, Tensor]] = {}  # what gradients are taken for, by the original's id
        self._shortened: dict[int, Tensor] = {}
        self._rows, self._batch_size = rows, 0
        self._args = tuple(self._argument(value) for value in args)
        self._kwargs = {name: self._argument(value) for name, value in kwargs.items()}
        self._unused: set[int] = set()  # the results that get no gradient, by position
        self._watch = _Watch(self._snapshot.storages)
        self._inner_result: str | None = None  # that leaves the block, though another one is computed from it

    def objection(
        self, eager: Forward, compiled: Forward, failure: Callable[[], str | None], *, allows_inner: bool = True
    ) -> str | None:
        """Returns why the engine cannot be relied on, or None. `failure` tells of one that the engine made up for."""
        if self._snapshot.obstacle:
            return self._snapshot.obstacle
        try:
            expected = self._run(eager, is_eager=True)
        except _Refused as refusal:
            return str(refusal)
        except Exception as error:
            if failed_allocation(error):
                raise
            return f"it could not be compared with eager PyTorch ({summary(error)})"
        if self._inner_result and not allows_inner:
            return f"a tensor from its middle leaves it, in {self._inner_result}"
        try:
            actual = self._run(compiled, is_eager=False)
            differing = actual.difference_from(self._run(eager, is_eager=True) if self._unused else expected)
            objection = failure() or (differing and f"{differing} differs from eager PyTorch's")
        except Exception as error:
            if failed_allocation(error):
                raise
            objection = f"it raised {summary(error)}"
        return self._watch.agreed(objection)

    def seconds(self, forward: Forward) -> float:
        """Times a forward and backward pass of a block to which there was no objection."""
        with self._without_trace(pack_checked):
            start = time.perf_counter()
            results = [each for each in tensors_in(forward(*self._args, **self._kwargs)) if each.grad_fn]
            self._gradients(results, [each.detach() for each in results])
            return time.perf_counter() - start

    @contextmanager
    def _without_trace(self, pack: Callable[[Tensor], Any]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(self._snapshot.rewound())
            stack.enter_context(saving_with(pack, unpack_checked))
            self._snapshot.replace(self._substitute)
            yield

    def _run(self, forward: Forward, *, is_eager: bool) -> Outcome:
        outcome, snapshot = Outcome(), self._snapshot
        with self._without_trace(self._watch.pack if is_eager else pack_checked):
            before = snapshot.contents()
            known = {id(value) for each in before for value in (each.values() if isinstance(each, dict) else each)}
            known |= set(map(id, (*self._args, *self._kwargs.values())))
            with self._watch if is_eager else nullcontext():
                output = forward(*self._args, **self._kwargs)
            if is_eager and (generator := snapshot.used_python_generator()):
                raise _Refused(f"it draws from `{generator}`, whose state Dynamo would take for a constant")
            found = list(leaves("the result", output, known))
            for label, value in snapshot.changes(before):
                found += [(f"`{path}`", leaf) for path, leaf in leaves(label, value, known)]
            results: dict[int, tuple[str, Tensor]] = {}
            for label, value in found:
                outcome.add(label, value)
                if isinstance(value, Tensor) and value.grad_fn and id(value) not in known:
                    results.setdefault(id(value), (label, value))
            if is_eager:
                self._inner_result = _inner_result(list(results.values()))
            trained = {position: value for position, (_, value) in enumerate(found) if id(value) in results}
            self._unused |= {position for position, value in trained.items() if is_compiled_as_unused(value)}
            with self._watch if is_eager else nullcontext():
                gradients = self._gradients([value for key, value in trained.items() if key not in self._unused])
            for (label, _), gradient in zip(self._sources.values(), gradients, strict=True):
                outcome.add_gradient(label, gradient)
            outcome.random_states, outcome.uses_tf32 = snapshot.random_states(), self._watch.has_seen_tf32
        return outcome

    def _gradients(self, results: list[Tensor], seeds: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
        if not (results and self._sources):
            return [None] * len(self._sources)
        generator = torch.Generator().manual_seed(0)
        seeds = seeds or [
            torch.randn(each.shape, generator=generator, device="cpu").to(each.detach()) for each in results
        ]
        with without_autocast():
            return torch.autograd.grad(results, [each for _, each in self._sources.values()], seeds, allow_unused=True)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return _mapped(self._argument, value)
        if self._rows and type(value) is Tensor and value.ndim:
            self._batch_size = self._batch_size or len(value)
            if len(value) == self._batch_size:
                shorter = Likeness.of(value).alias(value.data[: self._rows])
                value = self._shortened.setdefault(id(value), shorter)
        return self._substitute(value)

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return _mapped(self._substitute, value)
        # A subclass may be a sharded weight of another block, which is not to be read.
        if type(value) not in (Tensor, nn.Parameter) or not value.requires_grad:
            return value
        if id(value) not in self._sources:
            alias = (
                nn.Parameter(value.data) if isinstance(value, nn.Parameter) else Likeness.of(value).alias(value.data)
            )
            vars(alias).update(vars(value))
            self._sources[id(value)] = self._names.get(id(value), "an input"), alias
        return self._sources[id(value)][1]


def _mapped(function: Callable[[Any], Any], values: tuple[Any, ...]) -> Any:
    items = list(map(function, values))
    if all(item is value for item, value in zip(items, values, strict=True)):
        return values
    return type(values)(*items) if hasattr(values, "_fields") else type(values)(items)


def _inner_result(results: list[tuple[str, Tensor]]) -> str | None:
    """In a graph, the gradient from the other result would not pass through it, where a hook or `grad` expects it."""
    if len(results) < 2:
        return None
    behind = set().union(*(upstream([result]) - {result.grad_fn} for _, result in results))
    return next((label for label, result in results if result.grad_fn in behind and label != _CACHE_WRITES), None)


class _Watch(TorchDispatchMode):
    """Stops the eager run before it writes what cannot be rewound, or waits for ranks that run no parity check."""

    supports_higher_order_operators = True

    def __init__(self, rewound: set[int]) -> None:
        super().__init__()
        self._rewound, self._writable = rewound, rewound | {0}
        self._overwritten: set[int] = set()
        self._group: tuple[int, torch.device] | None = None
        self.has_seen_tf32 = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def pack(self, tensor: Tensor) -> Any:
        """The next call would overwrite such a buffer under eager PyTorch's backward, but not under a graph's."""
        if storage_id(tensor) in self._overwritten:
            raise _Refused("autograd saves a buffer that each call overwrites")
        return pack_checked(tensor)

    def agreed(self, objection: str | None) -> str | None:
        """The ranks of a tensor-parallel group try a block together, so all must come to one verdict."""
        if self._group is None:
            return objection
        handle, device = self._group
        count = getattr(torch.ops, TENSOR_PARALLEL).all_reduce(
            torch.tensor([int(bool(objection))], device=device), handle
        )
        return objection or ("it differs from eager PyTorch on another rank" if count else None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(operator, OpOverload):
            if operator.namespace == TENSOR_PARALLEL:
                self._group = args[1], args[0].device
            elif "c10d" in operator.namespace:
                raise _Refused("it communicates with other ranks")
            self.has_seen_tf32 |= may_round(operator, args)
            written = written_arguments(operator, args, kwargs)
            if any(storage_id(tensor) not in self._writable for tensor in written):
                raise _Refused("it overwrites an input, a weight or a large tensor that is not a buffer")
            self._overwritten |= self._rewound.intersection(map(storage_id, written))
        result = operator(*args, **kwargs)
        if not getattr(operator, "is_view", False) or operator is torch.ops.aten.lift_fresh.default:
            self._writable.update(map(storage_id, tensors_in(result)))
        return result
