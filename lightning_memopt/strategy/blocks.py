"""Puts engine and recompute together on a model's blocks, and the chunked loss on its head."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat import importing, lightning
from lightning_memopt._compat.lightning import Precision
from lightning_memopt._compat.torch import RECOMPUTE, UnderCompiler
from lightning_memopt._native import HeapLimiter, return_freed_memory
from lightning_memopt._notices import Notices, listed
from lightning_memopt._optimizer_step import before_update, fused_on_cpu, is_fusable
from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError, EngineError
from lightning_memopt.layers.checkpointing import without_own_checkpointing
from lightning_memopt.layers.discovery import find_blocks
from lightning_memopt.layers.forward import Forward, WhenCompiled, cache_deferral, routed
from lightning_memopt.memory.advice import RecomputeAdvice
from lightning_memopt.memory.chunked_loss import ChunkedLoss
from lightning_memopt.memory.recompute import recompute
from lightning_memopt.planner.setting import HOST, Plan
from lightning_memopt.strategy.options import Options
from lightning_memopt.strategy.report import LayerReport, Report

if TYPE_CHECKING:
    from lightning_memopt.engine.capture import Engine

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
StepKind = Literal["training", "evaluation", "prediction"]


class Blocks:
    """The blocks of one model, for one run of the Trainer."""

    def __init__(
        self, model: nn.Module, options: Options, device: torch.device, precision: Precision, notices: Notices
    ) -> None:
        is_fp8 = isinstance(precision, lightning.package_of(precision).plugins.TransformerEnginePrecision)
        if is_fp8 and options.replaces_checkpointing:
            raise ConfigurationError(
                "Transformer Engine updates its scales after each forward pass, so a block that is recomputed would "
                'give other values. Set recompute="off", or choose another `precision`.'
            )
        for fallback, instead in (
            (options.engine_fallback, "The blocks run in eager PyTorch"),
            (options.chunked_loss_fallback, "The loss is not chunked"),
        ):
            if fallback:
                notices.say(fallback, f"{instead}, as {fallback}.")
        self.options, self.precision = options, precision
        self.engine = _build_engine(options, device, notices)
        is_open = options.recompute is None and not options.memory_budget and not RECOMPUTE.obstacle()
        self.advice = RecomputeAdvice() if is_open else None
        self.in_step = self.is_suspended = self._update_needs_room = False
        trim_arena = self.engine.backend.trim if self.engine else None
        self.limit_heap = HeapLimiter(is_active=device.type == "cpu", last_resort=trim_arena)
        self._model, self._is_on_cpu = model, device.type == "cpu"  # trimming a GPU's arena waits for the GPU
        self._notices = notices
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._trainable_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        self._runners = [_Runner(name, block, self) for name, block in find_blocks(model, options.layers).items()]
        self._loss = None
        if options.chunked_loss:
            self._loss = ChunkedLoss(model, self.modules, notices, same_graph=options.zero.stage >= 2)

    @property
    def modules(self) -> list[nn.Module]:
        return [runner.block for runner in self._runners]

    @contextmanager
    def installed(self, optimizers: Sequence[Optimizer] = ()) -> Iterator[None]:
        self._update_needs_room = self.options.zero.stage > 0 or not all(map(is_fusable, optimizers))
        with ExitStack() as stack:
            if self.engine:
                stack.callback(self.engine.backend.close)
            for runner in self._runners:
                stack.enter_context(routed(runner.block, runner.run, when_compiled=runner.when_compiled))
            if self._loss:
                stack.enter_context(self._loss.installed())
            if self.limit_heap.is_active and self.options.memory_budget:
                # These hooks fire all through the backward pass.
                for weight in filter(lambda weight: weight.requires_grad, self._model.parameters()):
                    stack.enter_context(weight.register_post_accumulate_grad_hook(self.limit_heap))
            for optimizer in optimizers:
                stack.enter_context(fused_on_cpu(optimizer))
                if self._loss:  # manual optimization
                    compute = partial(self._loss.compute_survivors, "they were kept beyond the optimizer's step")
                    stack.enter_context(before_update(optimizer, compute))
            yield

    @contextmanager
    def step(self, kind: StepKind) -> Iterator[None]:
        loss = None if kind == "prediction" else self._loss
        self.in_step = True
        try:
            with loss.step(training=kind == "training") if loss else nullcontext():
                yield
        finally:
            self.in_step = False

    def follow(self, plan: Plan) -> None:
        for runner in self._runners:
            runner.mode = plan.recompute.get(runner.name, runner.mode)
        if self._loss:
            self._loss.limit_pieces(plan.loss_rows)
        if self.engine:
            self.engine.backend.trim()  # its free chunks have the sizes of other batches

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this context the model runs as it would without them, and nothing is counted."""
        with attributes(self, is_suspended=True), self._loss.suspended() if self._loss else nullcontext():
            yield

    def after_backward(self) -> None:
        if self._loss:
            self._loss.compute_kept_gradients()
        # The engine keeps its memory for the next step, unless the update's temporaries would come on top.
        if self.engine and self._update_needs_room and (self._is_on_cpu or self.options.memory_budget):
            self.engine.backend.trim()
        if self.options.memory_budget and self._update_needs_room:
            return_freed_memory()

    def review_first_training_step(self, world_size: int) -> None:
        if self.advice and (message := self.advice.message(self._state_bytes(world_size))):
            self._notices.say("advice", message)
        self.advice = None
        wants_blocks = self.engine or self.options.recompute in ("selective", "layer")
        if wants_blocks and not any(runner.calls for runner in self._runners):
            names = listed(runner.name for runner in self._runners) or "the model has none"
            message = (
                f"`training_step` called none of the blocks ({names}), so it ran in plain PyTorch without recompute. "
                "Set `layers` to modules that it calls."
            )
            if self.options.strict and self.engine:
                raise EngineError(f"strict=True, but {message}")
            self._notices.say("no blocks", message)

    def _state_bytes(self, world_size: int) -> int:
        """Weights, gradients and two moments on this rank, by the ZeRO paper's formula."""
        stage = self.options.zero.stage
        copies = (2 / (world_size if stage >= 1 else 1), 1 / (world_size if stage >= 2 else 1))
        weights = self._weight_bytes / (world_size if stage == 3 else 1)
        return int(weights + self._trainable_bytes * sum(copies))

    def report(self) -> Report:
        engine, zero = self.engine, self.options.zero
        counts = (engine.compilations, engine.backend.exports, engine.backend.cache_hits) if engine else (0, 0, 0)
        loss = (
            self._loss.outcome() if self._loss else (False, self.options.chunked_loss_fallback or "chunked_loss=False")
        )
        return Report(tuple(runner.report() for runner in self._runners), zero.stage, zero.offload, *counts, *loss)


class _Runner:
    """One block's forward: the cache set aside, then recompute, then the engine."""

    def __init__(self, name: str, block: nn.Module, blocks: Blocks) -> None:
        self.name, self.block = name, block
        self.calls = 0
        self._is_under_compile = False
        self._blocks = blocks
        self.mode = blocks.options.recompute or "off"
        self._captured = blocks.engine.block(name, block) if blocks.engine else None
        is_untouched = not self._captured and self.mode == "off" and not blocks.options.memory_budget
        self._deferral = None if is_untouched else cache_deferral(block)
        self.when_compiled: WhenCompiled = "bypass" if is_untouched else "stop" if self._captured else "resume"

    def run(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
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
                forward_context=self._blocks.precision.forward_context if self._blocks.in_step else nullcontext,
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


def _build_engine(options: Options, device: torch.device, notices: Notices) -> "Engine | None":
    if options.engine == "torch":
        return None
    from lightning_memopt.engine.backends import Backend, InductorBackend
    from lightning_memopt.engine.capture import Engine

    backend: Backend = InductorBackend()
    if options.engine == "ort":
        with importing('engine="ort"'):
            from lightning_memopt.engine.onnx_backend import OnnxRuntimeBackend

        profile_dir = os.environ.get("MEMOPT_ORT_PROFILE_DIR")
        backend = OnnxRuntimeBackend(device, options.cache_folder, notices, Path(profile_dir) if profile_dir else None)
    return Engine(options.engine, backend, notices, strict=options.strict)
