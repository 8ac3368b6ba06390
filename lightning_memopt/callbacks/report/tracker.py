"""Follows one run of the Trainer on one rank."""

import time
from dataclasses import dataclass, replace
from typing import Any

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.callbacks.report.gauges import PeakGauge, StateGauge
from lightning_memopt.callbacks.report.pace import BatchSize, Speed, Tally, over_ranks
from lightning_memopt.callbacks.report.recording import Recording, Taps
from lightning_memopt.callbacks.report.timeline import Timeline, highest_of, other_of
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.trainer.strategy import StrategyMixin

HIGHER = 1.02  # times a peak that counts as the same

_ATTEMPTS = 8  # at recording a typical step
_SECONDS_BETWEEN_READINGS = 0.1  # a reading would take 1% of a short step
_SIMILAR, _LARGER = 0.9, 1.25  # times the elements of the recorded batch


@dataclass
class RecordedStep:
    recording: Recording
    number: int  # the Trainer's `global_step` as it began
    size: BatchSize
    is_typical: bool = False  # it had an update, and not the first, which makes the optimizer's state

    @property
    def peak(self) -> int:
        return highest_of(self.recording.timeline.points).memory.total


class Tracker:
    """Records the first steps until one is typical, and later any much larger batch. Other steps are only timed."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.device = trainer, trainer.strategy.root_device
        self.peak = PeakGauge(self.device)
        self.taps = Taps({})
        self.baseline: int | None = None  # what the process held besides the state, as training began
        self.recorded: RecordedStep | None = None
        self.shown: RecordedStep | None = None  # in the chart
        self.is_cut_short = False  # the run ended within the recorded step
        self.recording: Recording | None = None  # while it goes on
        self.steps = 0
        self._attempts = 0
        self._peak_read_at = 0.0
        self._first_step = self._step_before = self._logger_step = 0
        self._since: float | None = None  # the time up to which the steps are tallied
        self._batch: BatchSize | None = None  # while it is trained on
        self._step_is_recorded = False
        self._step, self._unlogged, self._recorded_steps, self._other_steps = Tally(), Tally(), Tally(), Tally()

    def start(self) -> None:
        trainer, model = self.trainer, self.trainer.lightning_module
        if isinstance(trainer.strategy, StrategyMixin):
            self.taps = Taps(
                {layer.name: model.get_submodule(layer.name) for layer in trainer.strategy.report().layers}
            )
        else:
            self.taps = Taps(find_blocks(model))
        (state := StateGauge(trainer)).page_in()
        self.baseline = max(device_of(self.device).in_use() - state.read().total, 0)
        self._first_step = self._step_before = trainer.global_step
        self.peak.restart()

    def begin_batch(self, batch: Any, index: int) -> None:
        size = self._batch = BatchSize.of(batch)
        if self._is_worth_recording(size, index):
            self._attempts += 1
            self._step_is_recorded = True
            self.recording = Recording(Timeline(StateGauge(self.trainer), self.peak))
            self.recorded = RecordedStep(self.recording, self.trainer.global_step, size)
            self.taps.connect(self.recording)
        self._since = self._since or time.perf_counter()

    def end_batch(self) -> None:
        trainer = self.trainer
        is_automatic, global_step = trainer.lightning_module.automatic_optimization, trainer.global_step
        if self.recording and self.recorded:
            self.recorded.is_typical = self._first_step < self._step_before < global_step
            self._stop_recording()
        ends_step = global_step > self._step_before or not is_automatic
        self._step_before = global_step
        logger_step = global_step - 1 if is_automatic else trainer.fit_loop.total_batch_idx
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = ends_step and interval and (logger_step + 1) % interval == 0
        if is_due:
            device_of(self.device).synchronize()
        now = time.perf_counter()
        if now > self._peak_read_at + _SECONDS_BETWEEN_READINGS:  # in case someone resets the counter
            self.peak.read()
            self._peak_read_at = now
        if self._batch and self._since:  # Lightning passes over a batch that is None
            self._step.add(Tally(0, now - self._since, self._batch.samples, self._batch.tokens))
        self._since, self._batch = now, None
        if ends_step:
            self._end_step(logger_step)
        if is_due:
            self.log()

    def pause(self) -> None:
        """Stops the clock between two batches, until the next begins."""
        if self._batch is None:
            self._since = None

    def end_epoch(self) -> None:
        self._stop_recording()  # a batch that ends the epoch early gets no `end_batch`
        self._since = self._batch = None

    def close(self) -> None:
        self.is_cut_short |= self.recording is not None
        try:
            self._stop_recording()
        finally:
            self.taps.close()

    def log(self) -> None:
        """Logs the figures of the steps since the last call. Every rank must call it, with or without a logger."""
        speed, peaks = over_ranks(self.trainer, self._unlogged.speed(self.trainer), self.peak.read())
        metrics = {
            "memory/peak_gib": max(peaks) / 2**30,
            "speed/step_seconds": speed.step_seconds,
            "speed/samples_per_second": speed.samples_per_second,
            "speed/tokens_per_second": speed.tokens_per_second,
        }
        for logger in self.trainer.loggers if self._unlogged.steps else ():
            logger.log_metrics({name: value for name, value in metrics.items() if value}, step=self._logger_step)
        self._unlogged = Tally()

    def speed(self) -> Speed:
        """Returns the mean speed without the recorded steps, which compile and warm up, unless there are no others."""
        return (self._other_steps if self._other_steps.steps else self._recorded_steps).speed(self.trainer)

    def held_now(self) -> Footprint:
        state = StateGauge(self.trainer).read()
        rest = max(device_of(self.device).in_use() - state.total, 0)
        idle = other_of(self.recorded.recording.timeline.points) if self.recorded else rest
        return replace(state, activations=max(rest - idle, 0), other=min(rest, idle))

    def _is_worth_recording(self, size: BatchSize, index: int) -> bool:
        if self.recorded is None or size.elements > _LARGER * self.recorded.size.elements:
            return True
        updates = (index + 1) % self.trainer.accumulate_grad_batches == 0 or self.trainer.is_last_batch
        is_similar = size.elements >= _SIMILAR * self.recorded.size.elements
        return not self.recorded.is_typical and self._attempts < _ATTEMPTS and updates and is_similar

    def _stop_recording(self) -> None:
        if (recording := self.recording) and (latest := self.recorded):
            earlier, self.shown, self.recording = self.shown, latest, None
            self.taps.disconnect()
            recording.stop()
            # On a GPU a spike can fall between two samples. Then only the step that first reached it has seen it.
            may_have_missed = not (self.is_cut_short or device_of(self.device).is_host)
            if may_have_missed and earlier and earlier.peak > HIGHER * latest.peak:
                self.shown = earlier

    def _end_step(self, logger_step: int) -> None:
        step, self._step = self._step, Tally()
        step.steps = 1
        self.steps += 1
        self._logger_step = logger_step
        self._unlogged.add(step)
        (self._recorded_steps if self._step_is_recorded else self._other_steps).add(step)
        self._step_is_recorded = False
