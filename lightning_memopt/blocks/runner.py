"""Runs one block's forward inside its wrappers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_memopt._compat.torch import UnderCompiler, is_within_forward_ad, is_within_function_transform
from lightning_memopt._saved_tensors import is_within_checkpoint
from lightning_memopt.blocks.autotune import largest_matrix
from lightning_memopt.blocks.captured import CapturedBlock
from lightning_memopt.blocks.checkpointing import without_own_checkpointing
from lightning_memopt.blocks.forward import Forward, WhenCompiled, cache_deferral
from lightning_memopt.blocks.overwrites import watching_overwrites
from lightning_memopt.blocks.recompute import Recompute
from lightning_memopt.blocks.revision import WORTH_A_REPLAY
from lightning_memopt.blocks.slicing import SLICED, Compute, Slicing
from lightning_memopt.blocks.snapshot import Snapshot
from lightning_memopt.engine.capture import Variant
from lightning_memopt.report import LayerReport

if TYPE_CHECKING:
    from lightning_memopt.blocks.blocks import Blocks

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TIGHTENED = "layer, for this call"


class Runner:
    """Wraps a forward. From the outside in: gathered weights, the key-value cache, slices, the engine, recompute."""

    def __init__(self, name: str, block: nn.Module, blocks: "Blocks", *, is_added: bool = False) -> None:
        """A block that `is_added` for its memory runs eagerly, and keeps its activations if it cannot be replayed."""
        options = blocks.options
        self.name, self.block, self.is_added = name, block, is_added
        self.calls = 0
        self.is_active = True  # else its parts are the blocks
        self._is_under_compile = self._has_used_products = False
        self._blocks = blocks
        self.mode = options.recompute or "off"
        self._on_engine = CapturedBlock(name, block, blocks.engine) if blocks.engine and not is_added else None
        least_bytes = WORTH_A_REPLAY * (is_added and not options.memory_budget)
        self.recompute = Recompute(
            name,
            block,
            is_planned=is_added or not options.recompute,
            least_bytes=least_bytes,
            is_urgent=lambda: blocks.are_gradients_final(),
        )
        self.slicing = Slicing(block)
        self._is_in_first_step, self._has_trained, self._refuses_hooks = True, False, False
        self._candidate = blocks.autotuner.candidates[name] if blocks.autotuner and self._on_engine else None
        self._deferral = None if self._is_untouched and not self._on_engine else cache_deferral(block)

    @property
    def _captured(self) -> CapturedBlock | None:
        """Is set if the block trains on the engine."""
        blocks = self._blocks
        is_faster = self._candidate and self._candidate.is_on_engine and blocks.has_room
        return self._on_engine if blocks.uses_engine or is_faster else None

    @property
    def _is_untouched(self) -> bool:
        is_on_engine = self._captured or (self._candidate and self._candidate.is_due)
        return not is_on_engine and self.mode == "off" and not self._blocks.options.memory_budget

    @property
    def when_compiled(self) -> WhenCompiled:
        if self._is_untouched and not self._blocks.gathering:
            return "bypass"
        return "stop" if self._captured else "resume"

    @property
    def obstacle(self) -> str | None:
        """Why a budget must plan without recomputing this block, if it must."""
        return self.recompute.obstacle

    @property
    def _mode(self) -> str:
        return "off" if self.obstacle else self.mode

    def begin_step(self) -> None:
        self._is_in_first_step = not self._has_trained
        self.recompute.begin_step()
        if self._on_engine:
            self._on_engine.begin_step()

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
        if not self.is_active:
            with without_own_checkpointing(self.block):
                return forward(*args, **kwargs)
        self.calls += 1
        self._is_under_compile |= isinstance(forward, UnderCompiler)
        mode = self._mode_for_call()
        compute = whole = partial(self._compute, forward, mode)
        if mode in SLICED and not (is_within_checkpoint() or is_within_function_transform()):
            compute = partial(self.slicing, forward, whole, most_slices=SLICED[mode])
        if self._deferral is None or self._is_untouched:
            return compute(args, kwargs)
        return self._deferral(compute, partial(self._with_real_cache, forward, whole), args, kwargs)

    def _mode_for_call(self) -> str:
        if not (is_short := self._blocks.is_short_of_memory):
            return self._mode
        keeps_more = self._mode in ("off", "selective") and torch.is_grad_enabled() and not is_within_checkpoint()
        return _TIGHTENED if is_short(self.name, keeps_more and not self.obstacle) else self._mode

    def _with_real_cache(self, forward: Forward, compute: Compute, args: Args, kwargs: Kwargs) -> Any:
        if torch.is_grad_enabled():
            return compute(args, kwargs)
        # Each block would need a graph of its own, for a token at a time.
        if self._captured:
            self._captured.fall_back("decoding from a key-value cache")
        return forward(*args, **kwargs)

    def _compute(self, forward: Forward, mode: str, args: Args, kwargs: Kwargs) -> Any:
        mode = "layer" if mode in SLICED else mode
        mode = mode if torch.is_grad_enabled() else "off"  # so that all blocks share one graph for evaluation
        compute = partial(self._with_hooks, forward, args, kwargs, mode)
        blocks = self._blocks
        # A new graph would take memory to compile.
        captured = None if mode == _TIGHTENED else self._on_engine
        if captured and blocks.uses_engine:
            return captured.run(forward, args, kwargs, Variant(mode), compute)
        if not torch.is_grad_enabled() or isinstance(forward, UnderCompiler):
            return compute(forward)
        eager = self._with_products(forward, mode, args, kwargs)
        if not (captured and blocks.has_room and blocks.autotuner and self._candidate):
            return self._with_hooks(eager, args, kwargs, mode, eager)
        variant = blocks.autotuner.variant(self.name, self.block, (args, kwargs), mode)
        if self._captured:
            return captured.run(forward, args, kwargs, variant, compute)
        if self._candidate.is_due:
            timing = captured.timed(forward, eager, args, kwargs, variant, is_frugal=bool(blocks.options.memory_budget))
            blocks.autotuner.record(self.name, timing)
        with self._candidate.running_eagerly():
            return self._with_hooks(eager, args, kwargs, mode, eager)

    def _with_products(self, forward: Forward, mode: str, args: Args, kwargs: Kwargs) -> Forward:
        """Selective recompute has to see the products. Watching for them slows a small block, and ends a fast path."""
        if not (products := self._blocks.products) or mode == "selective" or not self._blocks.in_step:
            return forward
        first = next((each for each in (*args, *kwargs.values()) if type(each) is torch.Tensor), None)
        if first is None or first.is_nested or not products.is_worth(first.shape[:-1].numel(), self._largest_matrix):
            return forward
        if not (self.block.training or any(weight.requires_grad for weight in self.block.parameters())):
            return forward
        return products.routing(forward, partial(setattr, self, "_has_used_products", True))

    @cached_property
    def _largest_matrix(self) -> int:
        return largest_matrix(self.block)

    def _with_hooks(self, forward: Forward, args: Args, kwargs: Kwargs, mode: str, call: Forward) -> Any:
        """Calls `call`, which is `forward` or its compiled form, under whichever saved-tensor hooks are due."""
        if not torch.is_grad_enabled() or is_within_function_transform() or is_within_forward_ad():
            return call(*args, **kwargs)
        if self._refuses_hooks:
            if mode != "off":
                self.recompute.refuse("it uses `torch.func`, which allows no saved-tensor hooks")
            return call(*args, **kwargs)
        is_first = self._is_in_first_step and call is forward and not self._is_untouched
        if not (is_first or (self._blocks.advice and call is forward)):
            return self._with_recompute(forward, args, kwargs, mode, call)
        start = Snapshot(self.block, args, kwargs)
        try:
            with watching_overwrites(self.name, self.block, self._blocks.notices.say) if is_first else nullcontext():
                return self._with_recompute(forward, args, kwargs, mode, call)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
        start.restore()
        self._refuses_hooks = True
        return self._with_hooks(forward, args, kwargs, mode, call)

    def _with_recompute(self, forward: Forward, args: Args, kwargs: Kwargs, mode: str, call: Forward) -> Any:
        self._has_trained = True
        if advice := self._blocks.advice:
            bound = (partial(function, *args, **kwargs) for function in (call, forward))
            return advice.measure(self.block, args, kwargs, *bound)
        if not self._blocks.options.replaces_checkpointing:
            return call(*args, **kwargs)

        def call_on_trimmed_heap(*args: Any, **kwargs: Any) -> Any:
            if self._blocks.heap and not self._blocks.options.memory_budget:  # that has a thread to do it
                self._blocks.heap.limit()
            return call(*args, **kwargs)

        with without_own_checkpointing(self.block):
            is_partitioned = mode == "selective" and call is not forward
            if mode == "off" or is_partitioned or is_within_checkpoint():  # the model's own decides what is kept
                return call_on_trimmed_heap(*args, **kwargs)
            return self.recompute(
                call_on_trimmed_heap,
                args,
                kwargs,
                keep_costly=mode == "selective",
                is_optional=self.is_added or mode == _TIGHTENED,
                is_compiled=call is not forward or isinstance(forward, UnderCompiler),
                context=partial(self._replaying, self._blocks.in_step),
            )

    @contextmanager
    def _replaying(self, in_step: bool) -> Iterator[None]:
        with self._blocks.forward_context() if in_step else nullcontext(), self._gathered():
            yield

    def _fallback(self) -> str | None:
        reasons = [f"not recomputed, as {self.obstacle}"] if self.obstacle else []
        if self.slicing.obstacle:
            reasons.append(f"not sliced, as {self.slicing.obstacle}")
        if self._captured:
            reasons += self._captured.fallbacks
        elif self._blocks.engine and self.is_added:
            reasons.append("all of it, as it is a block only for its memory")
        elif self._is_under_compile:
            if self.mode == "selective":
                reasons.append('all of it, as your `torch.compile` does not compile under recompute="selective"')
        elif self._on_engine and self._candidate and self._blocks.has_room:
            why_not = self._candidate.why_not if self._candidate.key else "only training is timed on both engines"
            reasons += self._on_engine.fallbacks or [f"all of it, as {why_not}"]
        elif self._blocks.engine:
            reasons.append("all of it, as that is faster within `memory_budget`, or all that fits")
        elif self._blocks.options.engine_fallback:
            reasons.append(self._blocks.options.engine_fallback)
        if self._has_used_products and not self._captured:
            reasons.append("only its large linear layers are on ONNX Runtime")
        return "; ".join(reasons) or None

    def report(self) -> LayerReport:
        options, graphs = self._blocks.options, self._captured.graphs if self._captured else []
        on_engine = any(graph.failure is None for graph in graphs)
        return LayerReport(
            name=self.name,
            engine=options.engine if on_engine else "torch",
            ort_operator_share=_share([(graph.operators_on_runtime, graph.operators) for graph in graphs]),
            ort_flop_share=_share([(graph.flops_on_runtime, graph.flops) for graph in graphs]),
            recompute="layer" if self.slicing.obstacle and self._mode in SLICED else self._mode,
            fallback=self._fallback(),
            calls=self.calls,
        )


def _share(parts: list[tuple[int, int]]) -> float:
    return sum(part for part, _ in parts) / (sum(whole for _, whole in parts) or 1)
