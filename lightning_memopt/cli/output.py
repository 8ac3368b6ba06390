"""What a run prints: one progress bar, one line for a warning, and nothing from the dependencies' start-up."""

import errno
import importlib
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities import disable_possible_user_warnings
from tqdm import tqdm

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.cli.launching import is_speaker
from lightning_memopt.cli.redaction import for_output

_SECONDS_BETWEEN_LINES = 60.0
_WARNED: set[str] = set()  # Python forgets what it has shown whenever a filter is added


def say(message: str) -> None:
    """Above the progress bar, and at once even into a file."""
    tqdm.write(message, sys.stdout)
    sys.stdout.flush()


@contextmanager
def calm() -> Iterator[None]:
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    for name in ("lightning.pytorch", "lightning.fabric", "httpx", "httpx2"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("DeepSpeed").addFilter(_is_news)  # a level would be reset when DeepSpeed is imported
    _calm_transformers()
    streams = {name: _Stream(getattr(sys, name)) for name in ("stdout", "stderr")}
    with attributes(warnings, formatwarning=_one_line), attributes(sys, **streams):
        yield


class _Stream:
    """Shows no value of a variable. It outlasts its terminal or its pipe, since the run has yet to save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._unless_closed(self._stream.write, for_output(text))
        return len(text)

    def flush(self) -> None:
        self._unless_closed(self._stream.flush)

    def _unless_closed(self, call: Callable[..., Any], *args: Any) -> None:
        try:
            call(*args)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _is_news(record: logging.LogRecord) -> bool:
    return "Setting accelerator to CPU" not in record.getMessage()


def _calm_transformers() -> None:
    """Through the environment, unless it has been read: importing transformers takes seconds."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "transformers" in sys.modules:
        logs = importlib.import_module("transformers.utils.logging")
        logs.set_verbosity(logs.log_levels.get(os.environ["TRANSFORMERS_VERBOSITY"], logging.ERROR))
        logs.disable_progress_bar()


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    if not is_speaker() or str(message) in _WARNED:
        return ""
    _WARNED.add(str(message))
    return f"memopt: warning: {message}\n"


class StepBar(ProgressBar):
    """One bar over the optimizer steps of the whole run. Into a file it prints a line a minute instead."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm | None = None
        self._printed = 0.0

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def print(self, *values: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._is_enabled:
            with tqdm.external_write_mode(kwargs.get("file")):
                print(*values, sep=sep, **kwargs)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        if self._is_enabled:
            self._printed = time.monotonic()
            self._bar = tqdm(
                total=total if 0 < total < float("inf") else None,
                initial=trainer.global_step,
                unit="step",
                dynamic_ncols=True,
                file=sys.stdout if sys.stdout.isatty() else io.StringIO(),
                mininterval=0.1 if sys.stdout.isatty() else _SECONDS_BETWEEN_LINES,
            )

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        self._show(trainer, as_line=time.monotonic() > self._printed + _SECONDS_BETWEEN_LINES)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._show(trainer, as_line=True)
        self._close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    def _show(self, trainer: pl.Trainer, *, as_line: bool) -> None:
        metrics = trainer.progress_bar_metrics  # on every rank, since reading them may reduce them
        if self._bar is None:
            return
        self._bar.set_postfix(metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)
        if as_line and not sys.stdout.isatty():
            print(tqdm.format_meter(**self._bar.format_dict | {"ncols": 0}), flush=True)
            self._printed = time.monotonic()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
