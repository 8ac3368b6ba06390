"""Runs one block's forward inside its wrappers."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_memopt._compat.torch import UnderCompiler
from lightning_memopt.blocks.checkpointing import without_own_checkpointing
from lightning_memopt.blocks.forward import Forward, WhenCompiled, cache_deferral
from lightning_memopt.blocks.recompute import HOST, recompute
from lightning_memopt.report import LayerReport

if TYPE_CHECKING:
    from lightning_memopt.blocks.blocks import Blocks

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Runner:
    """Wraps a forward, from the outside in: gathered weights, the key-value cache set aside, recompute, the engine."""

    def __init__(self, name: str, block: nn.Module, blocks: "Blocks") -> None:
        self.name, self.block = name, block
        self.calls = 0
        self._is_under_compile = False
        self._blocks = blocks
        self.mode = blocks.options.recompute or "off"
        self._captured = blocks.engine.block(name, block) if blocks.engine else None
        is_untouched = not self._captured and self.mode == "off" and not blocks.options.memory_budget
        self._deferral = None if is_untouched else cache_deferral(block)
        self._is_untouched = is_untouched

    @property
    def when_compiled(self) -> WhenCompiled:
        if self._is_untouched and not self._blocks.gathering:
            return "bypass"
        return "stop" if self._captured else "resume"

    def run(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        with self._gathered():
            return self._run(forward, args, kwargs)

    def _gathered(self) -> AbstractContextManager[None]:
        return self._blocks.gathering(self.block) if self._blocks.gathering else nullcontext()

    def _run(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        # Outside a step lie callbacks and the model summary. With gradients on, also the replay of a user's own
        # checkpointing, which must take the path that its forward took.
        if self._blocks.is_suspended or not (self._blocks.in_step or torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        self.calls += 1
        self._is_under_compile |= isinstance(forward, UnderCompiler)
        compute = partial(self._compute, forward)
        if self._deferral is None:
            output = compute(args, kwargs)
        else:
            output = self._deferral(compute, partial(self._with_real_cache, forward), args, kwargs)
        if self._blocks.options.memory_budget:
            self._blocks.limit_heap()
        return output

    def _with_real_cache(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if torch.is_grad_enabled():
            return self._compute(forward, args, kwargs)
        # Each block would need a graph of its own, for a token at a time.
        if self._captured:
            self._captured.fall_back("decoding from a key-value cache")
        return forward(*args, **kwargs)

    def _compute(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        mode = "layer" if self.mode == HOST else self.mode
        mode = mode if torch.is_grad_enabled() else "off"  # so that all blocks share one graph for evaluation
        call = self._captured.prepare(forward, mode) if self._captured else forward
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if advice := self._blocks.advice:
            bound = (partial(function, *args, **kwargs) for function in (call, forward))
            return advice.measure(self.block, (args, kwargs), *bound)
        if not self._blocks.options.replaces_checkpointing:
            return call(*args, **kwargs)

        def call_on_trimmed_heap(*args: Any, **kwargs: Any) -> Any:
            self._blocks.limit_heap()
            with self._gathered():  # again, for a replay
                return call(*args, **kwargs)

        with without_own_checkpointing(self.block):
            if mode == "off" or (mode == "selective" and self._captured):  # the graph was partitioned that way
                return call_on_trimmed_heap(*args, **kwargs)
            return recompute(
                call_on_trimmed_heap,
                self.block,
                args,
                kwargs,
                keep_costly=mode == "selective",
                on_host=self.mode == HOST,
                forward_context=self._blocks.forward_context if self._blocks.in_step else nullcontext,
            )

    def _fallback(self) -> str | None:
        if self._captured:
            return "; ".join(self._captured.fallbacks) or None
        if self._is_under_compile and self.mode == "selective":
            return 'all of it, as your `torch.compile` does not compile under recompute="selective"'
        return self._blocks.options.engine_fallback

    def report(self) -> LayerReport:
        options, graphs = self._blocks.options, self._captured.graphs if self._captured else []
        on_engine = any(graph.failure is None for graph in graphs)
        return LayerReport(
            name=self.name,
            engine=options.engine if on_engine else "torch",
            ort_operator_share=_share([(graph.operators_on_runtime, graph.operators) for graph in graphs]),
            ort_flop_share=_share([(graph.flops_on_runtime, graph.flops) for graph in graphs]),
            recompute=self.mode,
            fallback=self._fallback(),
            calls=self.calls,
        )


def _share(parts: list[tuple[int, int]]) -> float:
    return sum(part for part, _ in parts) / (sum(whole for _, whole in parts) or 1)
