"""Keeps the values of environment variables out of the hyper-parameters that are saved and logged."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_memopt._compat import lightning
from lightning_memopt._compat.scoped import methods
from lightning_memopt.cli.redaction import redacted


class UnresolvedHyperparameters(pl.Callback):
    """The module's own `hparams` keep the values. `on_save_checkpoint` would miss a save of the weights alone."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        self._spellings, self._overrides = spellings, ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spellings,)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._overrides.enter_context(lightning.around_dump(trainer, self._dump))
        for logger in trainer.loggers:
            self._overrides.enter_context(methods(logger, log_hyperparams=partial(self._log, logger.log_hyperparams)))

    def _dump(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = dump(*args, **kwargs)
        keys = (pl.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)
        return checkpoint | {key: redacted(checkpoint[key], self._spellings) for key in keys if key in checkpoint}

    def _log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        log(*redacted(args, self._spellings), **redacted(kwargs, self._spellings))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._overrides.close()
