"""Decides for each call of a block whether the engine may run it, and keeps track of where it really ran."""

import statistics
import time
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    capture_error,
    forward_hook_tables,
    is_end_of_replay,
    is_within_forward_ad,
    is_within_function_transform,
    tensors_in,
)
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.blocks.autotune import Timing
from lightning_memopt.blocks.parity import ParityCheck, rows_to_check
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy
from lightning_memopt.blocks.recompute.wrapper import Recompute
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.rewind.variables import LIBRARIES, package_of
from lightning_memopt.blocks.routing import Args, Forward, Kwargs
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.device.random import RandomState
from lightning_memopt.engine.capture import CaptureCall, Engine, NotCompiled, Unchecked, Variant
from lightning_memopt.engine.coverage import Coverage
from lightning_memopt.errors import EngineError, RecomputeError, first_line, listed, summary

# Training and evaluation, with and without a mask, with sizes of 1 as cases of their own: a block that needs more
# compilations than this depends on something that never stops changing.
_COMPILATIONS_PER_BLOCK = 24
_TIMED_ROUNDS = 5  # after one to warm up

Compute = Callable[[Forward | None], Any]  # calls the compiled forward, or else the block's own, within recompute


class _Declined(Exception):
    """Says why the block must run eagerly."""


class CapturedBlock:
    """One block on an engine: as one graph if it can be, else in pieces if the user chose the engine, else eagerly."""

    def __init__(self, name: str, block: nn.Module, engine: Engine) -> None:
        self.graphs: list[Coverage] = []  # those of the latest training call, or of the latest call before any
        self.fallbacks: dict[str, None] = {}
        self._name, self._block, self._engine = name, block, engine
        self._has_trained = False
        self._compilations = 0
        self._graph_break: str | None = None
        self._checked_pieces: set[Coverage] = set()
        self._is_eager = {True: False, False: False}  # with gradients, and without
        self._unused: dict[str, frozenset[int]] = {}
        self._found = _Findings()

    def run(self, forward: Forward, args: Args, kwargs: Kwargs, variant: Variant, compute: Compute) -> Any:
        if self._is_eager[torch.is_grad_enabled()]:
            self._set_graphs([])
            return compute(None)
        if not (reason := _obstacle(args, kwargs)):
            try:
                return self._on_engine(forward, args, kwargs, variant, compute)
            except _Declined as declined:
                reason, lasts = str(declined), True
        else:
            lasts = False
        output = compute(None)  # a fault in the user's code surfaces here, as itself, before anything is recorded
        self._is_eager[torch.is_grad_enabled()] |= lasts
        self._set_graphs([])
        self._fall_back_wholly(reason)
        return output

    def timed(
        self, forward: Forward, eager: Forward, args: Args, kwargs: Kwargs, variant: Variant, *, saves_memory: bool
    ) -> Timing:
        """Compiles the block and runs that and `eager` by turns, leaving no trace.

        If it `saves_memory`, it takes a quarter of the batch.
        """
        start, recompute, block = time.perf_counter(), variant.recompute, self._block
        objection = _obstacle(args, kwargs)
        for rows in () if objection else rows_to_check(args, kwargs):
            if not (
                objection := self._try(forward, variant, self._engine.checked, ParityCheck(block, args, kwargs, rows))
            ):
                break
        compile_seconds = time.perf_counter() - start
        if objection:
            self._fall_back_wholly(objection)
            return Timing(0, compile_seconds)
        check = ParityCheck(
            block, args, kwargs, rows and max(rows, len(tensors_in((args, kwargs))[0]) // 4) if saves_memory else None
        )
        recomputed = Recompute(self._name, block, is_required=True)

        def seconds(call: Forward) -> float:
            compiled, policy = None if call is eager else call, BlockPolicy(recompute)
            if recompute == "off":
                return check.seconds(call)
            return check.seconds(
                lambda *args, **kwargs: recomputed(BlockCall.run, BlockCall(eager, args, kwargs, compiled), policy)
            )

        try:
            ratios = [
                seconds(eager) / seconds(self._engine.prepare(forward, variant, CaptureCall(_Findings(), None)))
                for _ in range(1 + _TIMED_ROUNDS)
            ]
        except Exception as error:
            if failed_allocation(error):
                raise
            self._fall_back_wholly(f"it could not be timed ({summary(error)})")
            return Timing(0, compile_seconds)
        finally:
            self._engine.backend.trim()
        return Timing(statistics.median(ratios[1:]), compile_seconds)

    def begin_step(self) -> None:
        """Acts on what the backward pass found. Within a step, the model's own checkpointing needs the same path."""
        found, self._found = self._found, _Findings()
        if found.failure:
            self._is_eager[True] = True
        elif found.unused.keys() & self._unused.keys():
            self._is_eager[True] = True
            self._fall_back_wholly("it changes which of its results get a gradient")
        self._unused |= found.unused

    def on_failure(self, reason: str) -> None:
        self._found.on_failure(reason)
        self.graphs = []
        self._fall_back_wholly(reason)

    def on_unused(self, code: str, positions: frozenset[int]) -> None:
        self._found.on_unused(code, positions)

    def fall_back(self, what: str, *, breaks_strict: bool = False) -> None:
        """Records that `what` stays in PyTorch. If the user chose the engine, says so once for all blocks."""
        engine = self._engine
        if breaks_strict and engine.strict:
            raise EngineError(
                f'strict=True, but the linear layers of {self._name} do not all run on engine="{engine.name}". '
                f"In PyTorch: {what}. Set strict=False to allow that, or leave the block out of `layers`."
            )
        self.fallbacks[what] = None
        if engine.is_chosen:
            engine.notices.say(
                what,
                f'Block {self._name} does not run wholly on engine="{engine.name}". In PyTorch: {what}. '
                "`strategy.report()` lists every such block.",
            )

    def _fall_back_wholly(self, reason: str) -> None:
        self.fall_back(f"all of it, as {reason}", breaks_strict=True)

    def _on_engine(self, forward: Forward, args: Args, kwargs: Kwargs, variant: Variant, compute: Compute) -> Any:
        if self._compilations > _COMPILATIONS_PER_BLOCK:
            raise _Declined(f"it was compiled {self._compilations} times (TORCH_LOGS=recompiles shows why)")
        checks = rows_to_check(args, kwargs)
        objection = None
        while True:
            variant = variant._replace(whole=self._graph_break is None, unused=frozenset(self._unused.items()))
            checked = self._engine.checked if variant.whole else self._checked_pieces
            if not objection and (variant.whole or checked):
                trace = CaptureCall(self, checked)
                # Before a whole graph, Dynamo only draws Python's random numbers.
                start = RandomState(with_numpy=False) if variant.whole else Snapshot(self._block, args, kwargs)
                try:
                    output = compute(self._engine.prepare(forward, variant, trace))
                except Unchecked:
                    start.restore()
                except Exception as error:
                    if is_end_of_replay(error) or isinstance(error, RecomputeError) or failed_allocation(error):
                        raise
                    start.restore()
                    self._allow_pieces(error)
                    continue
                else:
                    self._record(trace)
                    return output
                finally:
                    self._compilations += trace.compiled
            if not checks:
                raise _Declined(objection or "it takes another path each time it runs")
            objection = self._try(forward, variant, checked, ParityCheck(self._block, args, kwargs, checks.pop(0)))

    def _allow_pieces(self, error: Exception) -> None:
        """Raises unless `error` is a graph break, and the block may have some."""
        if isinstance(error, NotCompiled):
            raise _Declined(f"it did not compile ({error})")
        if self._graph_break or not isinstance(error, capture_error()):
            raise _Declined(f"it raised {summary(error)}")
        cause = first_line(error)[:200] or type(error).__name__
        # The code between pieces can do anything, such as write to a file, and a parity check would repeat that.
        hooks = (hook for table in forward_hook_tables(list(self._block.modules())[1:]) for hook in table.values())
        has_hooks = any(not isinstance(hook, FunctionType) or package_of(hook) not in LIBRARIES for hook in hooks)
        if not self._engine.is_chosen or has_hooks or is_within_checkpoint():
            raise _Declined(f"it has a graph break ({cause})")
        self._graph_break = cause

    def _try(self, forward: Forward, variant: Variant, checked: set[Coverage], check: ParityCheck) -> str | None:
        trace = CaptureCall(found := _Findings(), None)
        compiled = self._engine.prepare(forward, variant, trace)
        objection = check.objection(forward, compiled, lambda: found.failure, allows_inner=self._engine.is_chosen)
        self._engine.backend.trim()  # its free chunks have the sizes of the parity check
        if not objection and not trace.graphs:
            objection = f"Dynamo captured nothing of it{self._with_missed(trace)}"
        if not objection:
            checked.update(trace.graphs)
        return objection

    def _set_graphs(self, graphs: list[Coverage]) -> None:
        training = self._block.training and torch.is_grad_enabled()
        if training or not self._has_trained:
            self.graphs, self._has_trained = graphs, training

    def _record(self, trace: CaptureCall) -> None:
        self._set_graphs(trace.graphs)
        for graph in trace.graphs:
            if graph.failure:
                self.fall_back(f"a graph, as {graph.failure}", breaks_strict=True)
            elif graph.lacking:
                what = f"{listed(graph.lacking)} (no ONNX Runtime kernel or lowering)"
                self.fall_back(what, breaks_strict=graph.linear_in_pytorch)
        if self._graph_break:
            missed = self._with_missed(trace)
            self.fall_back(f"the code around a graph break ({self._graph_break}){missed}", breaks_strict=bool(missed))
        elif not trace.graphs:
            self._fall_back_wholly("Dynamo captured nothing of it")

    def _with_missed(self, trace: CaptureCall) -> str:
        missed = [name for name, weight in _linear_weights(self._block) if id(weight) not in trace.graph_inputs]
        return f", with {listed(missed)}" if missed else ""


class _Findings:
    """What the backward passes of a step or of a parity check ran into."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.unused: dict[str, frozenset[int]] = {}

    def on_failure(self, reason: str) -> None:
        self.failure = reason

    def on_unused(self, code: str, positions: frozenset[int]) -> None:
        self.unused[code] = positions


def _obstacle(args: Args, kwargs: Kwargs) -> str | None:
    """Returns why this one call cannot be captured."""
    if is_within_function_transform() or is_within_forward_ad():
        return "it is called under `torch.func` or forward-mode differentiation"
    for tensor in tensors_in((args, kwargs)):
        if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter):
            return f"it is given a tensor subclass ({type(tensor).__name__})"
    return None


def _linear_weights(block: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in block.named_modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield from (item for item in module.named_parameters(prefix, recurse=False) if item[1].ndim == 2)
