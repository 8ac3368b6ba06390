"""Puts the engine and recompute on a model's blocks."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from lightning_memopt._compat import importing
from lightning_memopt._compat.torch import RECOMPUTE
from lightning_memopt._native import return_freed_memory
from lightning_memopt._notices import Notices, listed
from lightning_memopt._scoped import attributes
from lightning_memopt.blocks.advice import RecomputeAdvice
from lightning_memopt.blocks.autotune import Autotuner
from lightning_memopt.blocks.forward import routed
from lightning_memopt.blocks.parts import segmented, with_those_beside
from lightning_memopt.blocks.revision import Revision, Usage
from lightning_memopt.blocks.runner import Runner
from lightning_memopt.blocks.saved import bytes_kept_for
from lightning_memopt.device.heap import Heap
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.errors import EngineError
from lightning_memopt.report import LayerReport

if TYPE_CHECKING:
    from lightning_memopt.engine.capture import Engine
    from lightning_memopt.engine.onnx_backend import OnnxRuntimeBackend
    from lightning_memopt.engine.products import Products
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
        heap: Heap | None,
        gather: Callable[[Any], list[Any]],
    ) -> None:
        if options.engine_fallback:
            notices.say(options.engine_fallback, f"The blocks run in eager PyTorch, as {options.engine_fallback}.")
        self.options, self.forward_context = options, forward_context
        self.gathering: Callable[[nn.Module], AbstractContextManager[None]] | None = None
        self.engine = _build_engine(options, device, notices)
        is_open = options.recompute is None and not options.memory_budget and not RECOMPUTE.obstacle()
        self.advice = RecomputeAdvice() if is_open else None
        self.in_step = self.is_suspended = False
        self.autotuner = None
        if self.engine and options.autotunes:
            timings = GraphCache(options.cache_folder / "timings", notices)
            self.autotuner = Autotuner(timings, cast("OnnxRuntimeBackend", self.engine.backend), gather)
        self.uses_engine = not self.autotuner  # for every block
        self.has_room = not options.memory_budget  # for a compilation that no plan has counted
        # Is called before each block, with whether it could keep less than planned. Returns whether it must.
        self.is_short_of_memory: Callable[[str, bool], bool] | None = None
        # Is called before each replay. Returns whether a wrong gradient would outlast a repeat of the step.
        self.are_gradients_final: Callable[[], bool] = bool
        self.heap = heap
        self._model, self.notices = model, notices
        self.repeated = dict(blocks)
        self._every = {block: Runner(name, block, self) for name, block in blocks.items()}
        self.runners = list(self._every.values())  # those in use
        self._added_routes = ExitStack()
        self._revision: Revision | None = None
        self._next: Mapping[str, nn.Module] | None = None

    @property
    def modules(self) -> list[nn.Module]:
        """Are the blocks that a backend shards by."""
        return list(self.repeated.values())

    @property
    def products(self) -> "Products | None":
        """Is set if eager code is to multiply on ONNX Runtime."""
        return self.autotuner.products if self.autotuner else None

    def begin_training_step(self, steps_left: int | None) -> None:
        if self.autotuner and self.autotuner.begin_step(self._model, steps_left):
            return_freed_memory()  # blocks that move to the engine leave it unused

    @property
    def every_runner(self) -> Iterable[Runner]:
        return self._every.values()

    @contextmanager
    def installed(self, gathering: Callable[[nn.Module], AbstractContextManager[None]] | None) -> Iterator[None]:
        """`gathering` gives the context in which a block has its weights."""
        self.gathering = gathering
        with ExitStack() as stack:
            for runner in map(self._every.__getitem__, self.modules):
                stack.enter_context(routed(runner.block, runner.run, when_compiled=runner.when_compiled))
            stack.enter_context(self._added_routes)
            self._route_added()
            yield

    def look_beside(self, heads: Collection[nn.Module]) -> None:
        """Recomputes the modules beside the blocks too, and lets the first steps show which of them are worth it."""
        is_chosen = bool(self.engine and self.engine.is_chosen)
        self._revision = Revision(self.repeated, is_layer=self.options.recompute == "layer", may_split=not is_chosen)
        self.use(with_those_beside(self._model, self.repeated, heads))

    def use(self, blocks: Mapping[str, nn.Module], modes: Mapping[str, str] | None = None) -> None:
        """Makes these the blocks. Those that are not among the repeated ones are added for their memory."""
        earlier = self.runners
        for name, block in blocks.items():
            if block not in self._every:
                self._every[block] = Runner(name, block, self, is_added=True)
        self.runners = [self._every[block] for block in blocks.values()]
        for runner in self.runners:
            runner.mode = (modes or {}).get(runner.name, runner.mode)
        if self.runners != earlier:
            for runner in self._every.values():
                runner.is_active = runner in self.runners
            self._route_added()

    def _route_added(self) -> None:
        self._added_routes.close()
        self._added_routes.enter_context(segmented({runner.name: runner.block for runner in self.runners}))
        for runner in (runner for runner in self.runners if runner.is_added):
            self._added_routes.enter_context(routed(runner.block, runner.run, when_compiled=runner.when_compiled))

    def close(self) -> None:
        if self.engine:
            self.engine.backend.close()

    def step(self) -> AbstractContextManager[None]:
        if self._next is not None:  # until now a replay could need the blocks as they were
            self.use(self._next)
            self._next = None
        for runner in self.runners:
            runner.begin_step()
        return attributes(self, in_step=True)

    @contextmanager
    def counting(self) -> Iterator[dict[str, Usage]]:
        """Yields what each block's recompute drops within this context."""
        with ExitStack() as stack:
            usage = {runner.name: Usage() for runner in self.runners}
            for runner in self.runners:
                stack.enter_context(attributes(runner.recompute, usage=usage[runner.name]))
            yield usage
        for runner in self.runners:
            usage[runner.name].slices = 1 if runner.slicing.obstacle else runner.slicing.slices

    def revising(self, step: Callable[[], Any]) -> Any:
        """Runs a training step's forward pass, and chooses the next one's blocks by it."""
        if not (revision := self._revision):
            return step()
        with self.counting() as usage:
            output = step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        kept = bytes_kept_for(loss) if isinstance(loss, Tensor) else 0
        self._next = revision.after_step({runner.name: runner.block for runner in self.runners}, usage, kept)
        if revision.message:
            self.notices.say("saves little", revision.message)
        self._revision = None if revision.is_done else revision
        return output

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
        if wants_blocks and not any(
            runner.calls for runner in [*self._reported, *map(self._every.__getitem__, self.modules)]
        ):
            names = listed(self.repeated) or "the model has none"
            message = (
                f"`training_step` called none of the blocks ({names}), so it ran in plain PyTorch without recompute. "
                "Set `layers` to modules that it calls."
            )
            if self.options.strict and self.engine:
                raise EngineError(f"strict=True, but {message}")
            self.notices.say("no blocks", message)

    def reports(self) -> tuple[LayerReport, ...]:
        return tuple(runner.report() for runner in self._reported)

    @property
    def _reported(self) -> list[Runner]:
        staying = [
            runner for runner in self.runners if not runner.is_added or self._next is None or runner.name in self._next
        ]
        return [runner for runner in staying if not runner.is_added or runner.recompute.has_dropped]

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
