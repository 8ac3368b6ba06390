"""Captures blocks with Dynamo, and runs only the graphs that have been compared with eager PyTorch."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from lightning_memopt._compat.torch import capture_restart, captured
from lightning_memopt.engine.coverage import Coverage
from lightning_memopt.engine.gradients import Differentiable, Listener
from lightning_memopt.engine.tape import Tape
from lightning_memopt.errors import Notices, summary

if TYPE_CHECKING:
    from lightning_memopt.engine.backends import EngineBackend


class Unchecked(BaseException):
    """A graph was about to run before its check. It is no `Exception`, which the block's own code might catch."""


class NotCompiled(Exception):
    """The backend failed on a graph."""


class Variant(NamedTuple):
    """What a compilation depends on, beyond what Dynamo guards."""

    recompute: str
    whole: bool = True  # else graph breaks are allowed
    unused: frozenset[tuple[str, frozenset[int]]] = frozenset()  # by a graph's code, its results without a gradient
    is_static: bool = False  # in all sizes but the batch's. That compiles faster, for some blocks by minutes


@dataclass
class CaptureCall:
    """What one call of a block may do, and what it did."""

    listener: Listener
    checked: set[Coverage] | None  # the graphs that may run. In a parity check all may
    graphs: list[Coverage] = field(default_factory=list)
    graph_inputs: set[int] = field(default_factory=set)
    compiled: bool = False


class _Current(threading.local):
    trace: CaptureCall


class Engine:
    """Compiles blocks for one backend. Identical blocks share a compilation."""

    def __init__(self, name: str, backend: "EngineBackend", notices: Notices, *, strict: bool, is_chosen: bool) -> None:
        self.name = name
        self.backend = backend
        self.notices = notices
        self.strict = strict
        self.is_chosen = is_chosen  # by the user, and not by "auto"
        self.compilations = 0
        self.checked: set[Coverage] = set()  # graphs of whole blocks. Dynamo's guards make those that share one alike
        self._current = _Current()
        self._compiled: dict[Variant, Callable[..., Any]] = {}

    def prepare(self, forward: Callable[..., Any], variant: Variant, trace: CaptureCall) -> Callable[..., Any]:
        """Returns a call that takes the same path when a recompute makes it again. Then it only saves tensors."""
        tape: Tape | None = None

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal tape
            if tape:
                with tape.replaying(only_saves=variant.whole):
                    return self._run(forward, args, kwargs, variant, CaptureCall(trace.listener, trace.checked))
            tape = Tape()
            with tape.recording() if variant.recompute == "layer" else nullcontext():
                return self._run(forward, args, kwargs, variant, trace)

        return call

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any, variant: Variant, trace: CaptureCall) -> Any:
        if variant not in self._compiled:
            compile_graph = partial(self._compile_graph, variant.recompute, dict(variant.unused))
            self._compiled[variant] = captured(compile_graph, whole=variant.whole, is_static=variant.is_static)
        outer, self._current.trace = getattr(self._current, "trace", trace), trace
        try:
            with _without_attention_fast_path():
                return self._compiled[variant](forward, args, kwargs)
        finally:
            self._current.trace = outer

    def _compile_graph(
        self, recompute: str, unused: Mapping[str, frozenset[int]], graph: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        self.compilations += 1
        self._current.trace.compiled = True
        coverage, failure = Coverage(), None
        try:
            differentiable = Differentiable(graph, unused.get(graph.code, frozenset()))
            compiled = self.backend.compile(graph, inputs, recompute, coverage)
        except capture_restart():
            raise
        except Exception as error:  # Dynamo would suppress it, or compile again for the next block
            failure = summary(error)

        def run_graph(*arguments: Any) -> Any:
            trace = self._current.trace
            if failure:
                raise NotCompiled(failure)
            if trace.checked is not None and coverage not in trace.checked:
                raise Unchecked
            trace.graphs.append(coverage)
            trace.graph_inputs.update(map(id, arguments))
            return differentiable(compiled, arguments, trace.listener)

        return run_graph


@contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """In evaluation `nn.TransformerEncoderLayer` would be one opaque operator, linear layers included."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
