"""Puts engine and recompute together on a model's blocks, and the chunked loss on its head."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat import importing, lightning
from lightning_memopt._compat.lightning import Precision
from lightning_memopt._compat.torch import RECOMPUTE
from lightning_memopt._native import HeapLimiter, return_freed_memory
from lightning_memopt._notices import Notices, listed
from lightning_memopt._optimizer_step import before_update, fused_on_cpu, is_fusable
from lightning_memopt._scoped import attributes
from lightning_memopt.blocks.advice import RecomputeAdvice
from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.blocks.forward import routed
from lightning_memopt.blocks.runner import Runner
from lightning_memopt.errors import ConfigurationError, EngineError
from lightning_memopt.loss.chunked_loss import ChunkedLoss
from lightning_memopt.options import Options
from lightning_memopt.planner.setting import Plan
from lightning_memopt.report import Report

if TYPE_CHECKING:
    from lightning_memopt.engine.capture import Engine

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
        self.options, self.forward_context = options, precision.forward_context
        self.gathering: Callable[[nn.Module], AbstractContextManager[None]] | None = None
        self.engine = _build_engine(options, device, notices)
        is_open = options.recompute is None and not options.memory_budget and not RECOMPUTE.obstacle()
        self.advice = RecomputeAdvice() if is_open else None
        self.in_step = self.is_suspended = self._update_needs_room = False
        trim_arena = self.engine.backend.trim if self.engine else None
        self.limit_heap = HeapLimiter(is_active=device.type == "cpu", last_resort=trim_arena)
        self._model, self._is_on_cpu = model, device.type == "cpu"  # trimming a GPU's arena waits for the GPU
        self.notices = notices
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._trainable_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        self._runners = [Runner(name, block, self) for name, block in find_blocks(model, options.layers).items()]
        self._loss = None
        if options.chunked_loss:
            self._loss = ChunkedLoss(model, self.modules, notices, same_graph=options.zero.stage >= 2)

    @property
    def modules(self) -> list[nn.Module]:
        return [runner.block for runner in self._runners]

    @property
    def not_replayable(self) -> set[str]:
        return {runner.name for runner in self._runners if runner.obstacle}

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
        for runner in self._runners:
            runner.begin_step()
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
            self.notices.say("advice", message)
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
            self.notices.say("no blocks", message)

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
    return Engine(options.engine, backend, notices, strict=options.strict, is_chosen=options.engine_is_chosen)
