"""Puts the engine and recompute on a model's blocks."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_memopt._compat import importing
from lightning_memopt._compat.torch import RECOMPUTE
from lightning_memopt._native import HeapLimiter
from lightning_memopt._notices import Notices, listed
from lightning_memopt._scoped import attributes
from lightning_memopt.blocks.advice import RecomputeAdvice
from lightning_memopt.blocks.forward import routed
from lightning_memopt.blocks.runner import Runner
from lightning_memopt.errors import EngineError
from lightning_memopt.report import LayerReport

if TYPE_CHECKING:
    from lightning_memopt.engine.capture import Engine
    from lightning_memopt.options import Options


class Blocks:
    """Holds the blocks of one model, for one run."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        options: "Options",
        device: torch.device,
        forward_context: Callable[[], AbstractContextManager[Any]],
        notices: Notices,
    ) -> None:
        if options.engine_fallback:
            notices.say(options.engine_fallback, f"The blocks run in eager PyTorch, as {options.engine_fallback}.")
        self.options, self.forward_context = options, forward_context
        self.gathering: Callable[[nn.Module], AbstractContextManager[None]] | None = None
        self.engine = _build_engine(options, device, notices)
        is_open = options.recompute is None and not options.memory_budget and not RECOMPUTE.obstacle()
        self.advice = RecomputeAdvice() if is_open else None
        self.in_step = self.is_suspended = False
        trim_arena = self.engine.backend.trim if self.engine else None
        self.limit_heap = HeapLimiter(is_active=device.type == "cpu", last_resort=trim_arena)
        self._model, self.notices = model, notices
        self._runners = [Runner(name, block, self) for name, block in blocks.items()]

    @property
    def modules(self) -> list[nn.Module]:
        return [runner.block for runner in self._runners]

    @property
    def not_replayable(self) -> set[str]:
        return {runner.name for runner in self._runners if runner.obstacle}

    @contextmanager
    def installed(self, gathering: Callable[[nn.Module], AbstractContextManager[None]] | None) -> Iterator[None]:
        """`gathering` gives the context in which a block has its weights."""
        self.gathering = gathering
        with ExitStack() as stack:
            for runner in self._runners:
                stack.enter_context(routed(runner.block, runner.run, when_compiled=runner.when_compiled))
            if self.limit_heap.is_active and self.options.memory_budget:
                # These hooks fire all through the backward pass.
                for weight in filter(lambda weight: weight.requires_grad, self._model.parameters()):
                    stack.enter_context(weight.register_post_accumulate_grad_hook(self.limit_heap))
            yield

    def close(self) -> None:
        if self.engine:
            self.engine.backend.close()

    def step(self) -> AbstractContextManager[None]:
        for runner in self._runners:
            runner.begin_step()
        return attributes(self, in_step=True)

    def follow(self, modes: Mapping[str, str]) -> None:
        for runner in self._runners:
            runner.mode = modes.get(runner.name, runner.mode)
        self.trim()  # the free chunks have the sizes of other batches

    def trim(self) -> None:
        """Returns the memory that the engine keeps for the next step."""
        if self.engine:
            self.engine.backend.trim()

    def suspended(self) -> AbstractContextManager[None]:
        """Within this context the blocks run as they would without their wrappers, and nothing is counted."""
        return attributes(self, is_suspended=True, gathering=None)

    def review_first_training_step(self, state_bytes: int) -> None:
        if self.advice and (message := self.advice.message(state_bytes)):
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

    def reports(self) -> tuple[LayerReport, ...]:
        return tuple(runner.report() for runner in self._runners)

    def counts(self) -> tuple[int, int, int]:
        """Returns the numbers of compilations, of exported graphs and of graphs from the cache."""
        engine = self.engine
        return (engine.compilations, engine.backend.exports, engine.backend.cache_hits) if engine else (0, 0, 0)


def _build_engine(options: "Options", device: torch.device, notices: Notices) -> "Engine | None":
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
