"""Holds a command to `memory_budget` where the Trainer's run does not: while the model is built, and after training."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_memopt._compat.scoped import environment
from lightning_memopt.device import HOST, device_of, heap
from lightning_memopt.device.footprint import size
from lightning_memopt.device.paging import PageWindow
from lightning_memopt.device.watch import Excess, MemoryWatch
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.report import Report
from lightning_memopt.trainer.strategy import StrategyMixin


class CommandMemory(pl.Callback):
    """Comes before the other callbacks. On a GPU it only reads the peak, as the model is there for the run alone."""

    def __init__(self) -> None:
        self._watch: MemoryWatch | None = None
        self._phase = ExitStack()
        self._excesses: list[Excess] = []
        self._peak = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a spawned rank has its own memory

    @contextmanager
    def watching(self, trainer: pl.Trainer) -> Iterator[None]:
        """Surrounds the building of the model, and `fit`."""
        with self._phase:
            self._begin(trainer, "before training began")
            yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A file of weights stays mapped while they are converted, and would count beside them."""
        if not self._watch:
            yield
            return
        window = PageWindow(lambda: None)
        with (
            environment(HF_DEACTIVATE_ASYNC_LOAD="1"),  # its threads would read ahead
            register_module_parameter_registration_hook(lambda *_: window.limit()),
            window.loading(),
        ):
            yield

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin(trainer, "after training had ended")

    def _begin(self, trainer: pl.Trainer, phase: str) -> None:
        strategy, device = trainer.strategy, trainer.strategy.root_device
        budget = strategy._options.memory_budget if isinstance(strategy, StrategyMixin) else None
        if budget and device_of(device).is_host:
            heap.trim()
            self._watch = MemoryWatch(device, budget.bytes_on(device, trainer.num_devices), lambda: None)
            self._watch.enter(phase)  # what came before is the run's, or an earlier job's
            self._phase.enter_context(self._watch.running())

    def _end(self) -> None:
        if self._watch:
            self._phase.close()
            self._excesses += filter(None, [self._watch.enter("")])
            self._watch, self._peak = None, max(self._peak, HOST.peak())

    def report(self, trainer: pl.Trainer) -> Report | None:
        """Ends the watch, and warns of what it saw. Returns the run's report, with the peak of the whole command."""
        self._end()
        strategy = trainer.strategy
        if not isinstance(strategy, StrategyMixin):
            return None
        report, budget = strategy.report(), strategy._options.memory_budget
        if not (budget and report.memory_budget):
            return report
        whose = f"The memory of rank {trainer.global_rank}" if trainer.world_size > 1 else "Memory"
        lines = [
            f"{whose} peaked at {size(excess.peak)}, above {budget.described(report.memory_budget)}, {excess.phase}"
            + (f", while it ran {excess.code}." if excess.code else ".")
            for excess in self._excesses
            # While the strategy is set up, the run watches too.
            if not any(
                f"at {size(excess.peak)}," in line and (excess.code or "") in line for line in report.budget_excesses
            )
        ]
        for line in lines:
            warnings.warn(line, MemOptWarning, stacklevel=1)
        peak = max(self._peak, report.measured_peak or 0)
        return replace(report, measured_peak=peak, budget_excesses=(*report.budget_excesses, *lines))
