"""Connects one run of the Trainer to ZeRO. Importing this module imports DeepSpeed."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._notices import Notices
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.parallel import weights
from lightning_memopt.parallel.config import ZeroSettings
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.zero import Zero
from lightning_memopt.strategy import zero_state, zero_trainer
from lightning_memopt.strategy.zero_step import ZeroStep

_SAVE_IN_MEMORY = 1 << 24  # bytes; the rest of a checkpoint waits in mapped files


class ZeroRun:
    def __init__(
        self,
        settings: ZeroSettings,
        model: pl.LightningModule,
        ranks: Ranks,
        device: torch.device,
        notices: Notices,
        scratch: Path,
    ) -> None:
        self.zero = Zero(settings, model, ranks, device, notices)
        self.step: ZeroStep | None = None
        self._model, self._ranks, self._notices, self._scratch = model, ranks, notices, scratch
        self._adaptations = ExitStack()

    def true_shapes(self) -> AbstractContextManager[None]:
        return weights.true_shapes(self._model)

    def start(self, trainer: pl.Trainer, blocks: list[nn.Module], *, fitting: bool) -> None:
        if fitting:
            zero_trainer.check_trainer(trainer, self.zero.settings)
        self.zero.start(blocks, trainer.optimizers[0] if fitting else None)
        self._adaptations.enter_context(zero_trainer.adapted(trainer, self.zero))
        if self.zero.optimizer:
            self.step = ZeroStep(self.zero.optimizer, self._model, trainer.precision_plugin, self._notices)

    def close(self, *, in_step: bool) -> None:
        self.step = None
        self._adaptations.close()
        self.zero.close(self._scratch, in_step=in_step)

    def state_dict(self) -> dict[str, Any]:
        with self._collecting() as collector:
            masters = self.zero.shards.masters() if self.zero.shards else {}
            return zero_state.whole_state_dict(self._model, masters, collector)

    def optimizer_state_dict(self, optimizer: Optimizer, names: list[list[str]]) -> dict[str, Any]:
        assert self.zero.shards
        with self._collecting() as collector:
            state = zero_state.optimizer_state(optimizer, names, self.zero.shards)
            return lightning_format.by_position(state, lambda stored: collector.keep(stored.read()))

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *, strict: bool) -> None:
        with zero_state.loading_module_by_module(self._model):
            self._model.load_state_dict(state_dict, strict=strict)
        if self.zero.optimizer:
            self.zero.optimizer.weights_changed = True

    def load_optimizer(self, saved: OptimizerState, checkpoint: Mapping[str, Any]) -> None:
        optimizer = self.zero.optimizer
        assert optimizer
        # The original takes the hyper-parameters, and its twin the state.
        settings_only = lightning_format.by_position(OptimizerState(saved.groups), lambda stored: stored.read())
        optimizer.original.load_state_dict(settings_only)
        zero_state.load_optimizer_state(optimizer, saved, self._notices)
        zero_state.load_masters(optimizer, checkpoint)

    @contextmanager
    def _collecting(self) -> Iterator[zero_state.Collector]:
        self._ranks.meet("Saving a checkpoint")
        collector = zero_state.Collector(Spill(self._scratch, _SAVE_IN_MEMORY), self._ranks.rank)
        yield collector
        with self._ranks.failing_together():
            collector.finish()
