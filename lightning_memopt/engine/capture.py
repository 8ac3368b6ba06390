"""Captures blocks with Dynamo, and keeps track of where each really ran."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from lightning_memopt._compat.torch import capture_error, capture_restart, captured
from lightning_memopt._notices import Notices, first_line, listed
from lightning_memopt.engine.coverage import Coverage
from lightning_memopt.engine.replay import Tape
from lightning_memopt.errors import EngineError

if TYPE_CHECKING:
    from lightning_memopt.engine.backends import Backend

# Training and evaluation, with and without a mask, with sizes of 1 as cases of their own: a block that needs more
# compilations than this depends on something that never stops changing.
_COMPILATIONS_PER_BLOCK = 24


@dataclass
class _Trace:
    """What one call of a block did."""

    graphs: list[Coverage] = field(default_factory=list)
    graph_inputs: set[int] = field(default_factory=set)
    compiled: bool = False


class _Current(threading.local):
    trace: _Trace


class Engine:
    """Compiles blocks for one backend. Identical blocks share a compilation, and sizes are symbolic from the start."""

    def __init__(self, name: str, backend: "Backend", notices: Notices, *, strict: bool) -> None:
        self.name = name
        self.backend = backend
        self.notices = notices
        self.strict = strict
        self.compilations = 0
        self._current = _Current()
        self._compiled: dict[tuple[str, bool], Callable[..., Any]] = {}

    def block(self, name: str, block: nn.Module) -> "CapturedBlock":
        return CapturedBlock(name, block, self)

    def run(
        self, forward: Callable[..., Any], args: Any, kwargs: Any, recompute: str, *, whole: bool
    ) -> tuple[Any, _Trace]:
        if (recompute, whole) not in self._compiled:
            self._compiled[recompute, whole] = captured(partial(self._compile_graph, recompute), whole=whole)
        trace = self._current.trace = _Trace()
        with _without_attention_fast_path():
            return self._compiled[recompute, whole](forward, args, kwargs), trace

    def _compile_graph(self, recompute: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.compilations += 1
        self._current.trace.compiled = True
        coverage = Coverage()
        try:
            compiled = self.backend.compile(graph, inputs, recompute, coverage)
        except capture_restart():
            raise
        except Exception as error:  # earlier graphs of this call may have run, so it cannot start over
            coverage = Coverage(linear_in_pytorch=True, failure=f"it did not compile: {_summary(error)}")
            compiled = graph.forward

        def run_graph(*arguments: Any) -> Any:
            trace = self._current.trace
            trace.graphs.append(coverage)
            trace.graph_inputs.update(map(id, arguments))
            return compiled(*arguments)

        return run_graph


class CapturedBlock:
    """One block on an engine: as one graph if it can be, else in pieces, and else in PyTorch."""

    def __init__(self, name: str, block: nn.Module, engine: Engine) -> None:
        self.graphs: list[Coverage] = []  # those of the latest training call, or of the latest call before any
        self.fallbacks: dict[str, None] = {}
        self._name, self._block, self._engine = name, block, engine
        self._has_trained = False
        self._compilations = 0
        self._graph_break: str | None = None

    def prepare(self, forward: Callable[..., Any], recompute: str) -> Callable[..., Any]:
        """A call that takes the same path when a recompute makes it again. Then it only saves tensors."""
        if self._compilations > _COMPILATIONS_PER_BLOCK:
            reason = f"it was compiled {self._compilations} times (TORCH_LOGS=recompiles shows why)"
            self.fall_back(f"all of it, as {reason}", breaks_strict=True)
            self.graphs = []
            return forward

        whole: bool | None = None
        tape = Tape()

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal whole
            if whole is not None:
                with tape.replaying(only_saves=whole):
                    return self._engine.run(forward, args, kwargs, recompute, whole=whole)[0]
            with tape.recording() if recompute == "layer" else nullcontext():
                output = self._first_run(forward, args, kwargs, recompute)
            whole = self._graph_break is None
            return output

        return call

    def fall_back(self, what: str, *, breaks_strict: bool = False) -> None:
        """Records that `what` stays in PyTorch, and says so once for all blocks."""
        engine = self._engine
        if breaks_strict and engine.strict:
            raise EngineError(
                f'strict=True, but the linear layers of {self._name} do not all run on engine="{engine.name}". '
                f"In PyTorch: {what}. Set strict=False to allow that, or leave the block out of `layers`."
            )
        self.fallbacks[what] = None
        engine.notices.say(
            what,
            f'Block {self._name} does not run wholly on engine="{engine.name}". In PyTorch: {what}. '
            "`strategy.report()` lists every such block.",
        )

    def _first_run(self, forward: Callable[..., Any], args: Any, kwargs: Any, recompute: str) -> Any:
        graph_break = self._graph_break
        if graph_break is None:
            try:
                output, trace = self._engine.run(forward, args, kwargs, recompute, whole=True)
            except capture_error() as error:  # nothing has run yet
                graph_break = _summary(error)
        if graph_break is not None:
            # A fault in the user's code surfaces here, as itself, before anything is recorded.
            output, trace = self._engine.run(forward, args, kwargs, recompute, whole=False)
        self._graph_break = graph_break
        self._record(trace)
        return output

    def _record(self, trace: _Trace) -> None:
        self._compilations += trace.compiled
        training = self._block.training and torch.is_grad_enabled()
        if training or not self._has_trained:
            self.graphs, self._has_trained = trace.graphs, training
        for graph in trace.graphs:
            if graph.failure:
                self.fall_back(f"a graph, as {graph.failure}", breaks_strict=True)
            elif graph.lacking:
                what = f"{listed(graph.lacking)} (no ONNX Runtime kernel or lowering)"
                self.fall_back(what, breaks_strict=graph.linear_in_pytorch)
        if not trace.graphs and not self._graph_break:
            self.fall_back("all of it, as Dynamo captured nothing", breaks_strict=True)
        if self._graph_break:
            weights = _linear_weights(self._block)
            missed = [name for name, weight in weights if id(weight) not in trace.graph_inputs]
            what = f"the code around a graph break ({self._graph_break})"
            self.fall_back(f"{what}, with {listed(missed)}" if missed else what, breaks_strict=bool(missed))


@contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """In evaluation `nn.TransformerEncoderLayer` would be one opaque operator, linear layers included."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _linear_weights(block: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in block.named_modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield from (item for item in module.named_parameters(prefix, recurse=False) if item[1].ndim == 2)


def _summary(error: Exception) -> str:
    return (first_line(error) or type(error).__name__)[:200]
