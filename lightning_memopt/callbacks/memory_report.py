"""Logs peak memory and speed, and writes a page on where the memory goes."""

import os
import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import CallbackBase, LightningModule, Trainer, package_of, require_same_package
from lightning_memopt.callbacks.report import out_of_memory
from lightning_memopt.callbacks.report.findings import Findings, gather
from lightning_memopt.callbacks.report.pace import over_ranks
from lightning_memopt.callbacks.report.page import render
from lightning_memopt.callbacks.report.tracker import Tracker
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.errors import ConfigurationError, MemOptWarning

_FILE_NAME = "memory-report.html"


class MemoryReportMixin(CallbackBase):
    """Logs peak memory, step time and throughput, and at the end of `fit` writes one HTML page. For any strategy.

    An out-of-memory error gets the breakdown and advice as a note. As training starts, this resets the process's peak
    counter once: CUDA's peak statistics, or on a CPU `VmHWM`.

    Args:
        path: An `.html` file, or a folder for `memory-report.html`. By default the Trainer's `log_dir`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(path, str | os.PathLike | None) or path == "":
            raise ConfigurationError(f"path={path!r} is not valid. Give an .html file or a folder.")
        self._path = None if path is None else os.fspath(path)
        self._destination: str | None = None
        self._watch: Tracker | None = None  # during a run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_same_package(self, trainer)
        self._watch, self._destination = Tracker(trainer), None
        if stage == "fit":
            path = os.fspath(self._path or trainer.log_dir or trainer.default_root_dir)
            is_file = self._path and path.lower().endswith((".html", ".htm"))
            self._destination = path if is_file else f"{path.rstrip('/')}/{_FILE_NAME}"

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watch = None

    @property
    def _running(self) -> Tracker:
        assert self._watch
        return self._watch

    # Steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._running.begin_batch(batch, batch_idx)

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if recording := self._running.recording:
            recording.before_zero_grad()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if recording := self._running.recording:
            recording.before_backward()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if recording := self._running.recording:
            recording.after_backward()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._running.end_batch()

    # What is no part of a step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.pause()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.end_epoch()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._watch:
            self._watch.pause()

    # The end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch = self._running
        watch.close()
        watch.log()
        speed, peaks = over_ranks(trainer, watch.speed(), watch.peak.read())
        # A resumed run that had nothing left to do keeps the page of the run that did it.
        if trainer.is_global_zero and watch.recorded and self._write(gather(watch, speed, dict(enumerate(peaks)))):
            self._announce()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """No collectives here: the other ranks may be anywhere."""
        watch, self._watch = self._watch, None
        if watch is None:
            return
        try:
            if cause := failed_allocation(exception):
                self._explain(watch, exception, cause)
                return
            watch.close()
            # After Ctrl-C or SIGTERM only. An error may be the echo of a rank that has just written its own page.
            is_stopped = not isinstance(exception, Exception) and trainer.is_global_zero and watch.recorded
            if is_stopped and self._write(gather(watch, watch.speed(), {0: watch.peak.read()})):
                self._announce()
        except Exception as error:  # it would take the place of the user's
            exception.add_note(f"MemoryReport failed too, with {type(error).__name__}: {error}")

    def _explain(self, watch: Tracker, exception: BaseException, cause: BaseException) -> None:
        failure = out_of_memory.examine(watch, cause)
        exception.add_note(out_of_memory.breakdown(watch, failure))
        findings = gather(watch, watch.speed(), {watch.trainer.global_rank: watch.peak.read()}, failure)
        exception.add_note(findings.advice)
        if self._write(findings):
            exception.add_note(f"Memory report: {self._destination}")

    def _announce(self) -> None:
        package_of(self).utilities.rank_zero_info(f"Memory report: {self._destination}")

    def _write(self, findings: Findings) -> bool:
        if self._destination is None:
            return False
        page = render(findings).encode(errors="replace")
        try:
            with atomic_write(as_path(self._destination)) as file:
                file.write(page)
        except (OSError, ValueError) as error:  # the trained model matters more
            warnings.warn(f"MemoryReport could not write {self._destination}: {error}", MemOptWarning, stacklevel=2)
            return False
        return True
