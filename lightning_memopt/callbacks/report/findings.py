"""Gathers what a run has shown, for the page and for an error's note."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.callbacks.report.forecast import GENERAL_ADVICE, Forecast, forecast
from lightning_memopt.callbacks.report.pace import Speed
from lightning_memopt.callbacks.report.recording import BlockUse
from lightning_memopt.callbacks.report.timeline import Point
from lightning_memopt.callbacks.report.tracker import Tracker
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.errors import MemOptError
from lightning_memopt.report import LayerReport, Report
from lightning_memopt.trainer.strategy import StrategyMixin


@dataclass(frozen=True)
class BlockRow:
    name: str
    use: BlockUse
    predicted: int | None
    layer: LayerReport | None  # only under MemOptStrategy


@dataclass(frozen=True)
class Failure:
    message: str
    place: str
    held: Footprint
    in_evaluation: bool = False


@dataclass(frozen=True)
class Findings:
    model: str
    settings: list[str]
    device: torch.device
    rank: int  # which the timeline and the blocks are of
    peaks: dict[int, int]  # by rank
    peak_is_exact: bool
    earlier_peak: int
    capacity: int
    steps: int
    speed: Speed
    recorded_step: int | None
    points: list[Point]
    blocks: list[BlockRow]
    forecast: Forecast | None
    why_no_forecast: str | None
    failure: Failure | None

    @property
    def peak(self) -> int:
        return max(self.peaks.values())

    @property
    def advice(self) -> str:
        if self.failure and self.failure.in_evaluation:
            return "Use a smaller batch for evaluation, and keep no outputs on the device from one batch to the next."
        return self.forecast.advice if self.forecast else GENERAL_ADVICE


def gather(watch: Tracker, speed: Speed, peaks: dict[int, int], failure: Failure | None = None) -> Findings:
    """Returns a run's findings. It uses no collective."""
    trainer, recorded, shown = watch.trainer, watch.recorded, watch.shown
    report = _strategy_report(trainer)
    layers = {layer.name: layer for layer in report.layers} if report else {}
    uses = recorded.recording.blocks if recorded else {}
    predicted, why_not = _predict(watch, out_of_memory=failure is not None)
    saved = predicted.saved if predicted else {}
    return Findings(
        model=type(trainer.lightning_module).__name__,
        settings=_settings(watch, report),
        device=watch.device,
        rank=trainer.global_rank,
        peaks=peaks,
        peak_is_exact=watch.peak.is_exact,
        earlier_peak=watch.peak.earlier,
        capacity=device_of(watch.device).capacity(),
        steps=watch.steps,
        speed=speed,
        recorded_step=shown.number if shown else None,
        points=shown.recording.timeline.points if shown else [],
        blocks=[
            BlockRow(name, uses.get(name, BlockUse()), saved.get(name), layers.get(name)) for name in watch.taps.blocks
        ],
        forecast=predicted,
        why_no_forecast=why_not,
        failure=failure,
    )


def _predict(watch: Tracker, *, out_of_memory: bool) -> tuple[Forecast | None, str | None]:
    if watch.recorded is None or watch.baseline is None:
        return None, "No training step began."
    try:
        return forecast(watch, out_of_memory=out_of_memory), None
    except MemOptError as error:
        return None, str(error)
    except Exception as error:  # such as running out of memory again. The measurements must not be lost over it.
        return None, f"{type(error).__name__}: {error}"


def _strategy_report(trainer: Trainer) -> Report | None:
    with suppress(MemOptError):  # its set-up failed
        if isinstance(trainer.strategy, StrategyMixin):
            return trainer.strategy.report()
    return None


def _settings(watch: Tracker, report: Report | None) -> list[str]:
    trainer, device = watch.trainer, watch.device
    name = "CPU" if device_of(device).is_host else device_of(device).name()
    shape = watch.recorded.size.shape if watch.recorded else ()
    settings = [
        type(trainer.strategy).__name__,
        report and report.zero_stage and f"ZeRO stage {report.zero_stage}",
        report and report.offload and f"offload: {report.offload}",
        report and report.chunked_loss and "chunked loss",
        name if trainer.world_size == 1 else f"{trainer.world_size} ranks on {name}",
        f"precision {trainer.precision}",
        shape and "batch " + " \N{MULTIPLICATION SIGN} ".join(map(str, shape)),
        trainer.accumulate_grad_batches > 1 and f"{trainer.accumulate_grad_batches} batches a step",
    ]
    return [setting for setting in settings if isinstance(setting, str) and setting]
