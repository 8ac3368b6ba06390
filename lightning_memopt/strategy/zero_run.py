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
from lightning_memopt.checkpoint.formats.deepspeed_writer import RankShard
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.parallel import shards, weights
from lightning_memopt.parallel.config import ZeroSettings
from lightning_memopt.parallel.layout import whole_shape
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.zero import Zero
from lightning_memopt.strategy import resuming, zero_state, zero_trainer
from lightning_memopt.strategy.zero_step import ZeroStep

_SAVE_IN_MEMORY = 1 << 22  # bytes; the rest of a checkpoint waits in mapped files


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

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self.zero.shards
        with self._collecting() as collector:
            state = OptimizerState(self._named_groups(optimizer), self.zero.shards.state())
            return lightning_format.by_position(state, lambda stored: collector.keep(stored.read()))

    def own_shard(self, optimizer: Optimizer, token: str) -> RankShard:
        assert self.zero.shards
        if self.zero.optimizer:
            self.zero.optimizer.adopt_changed_weights()
        stage, ranks, partitions = self.zero.settings.stage, self._ranks, self.zero.shards.flat_partitions()
        names = {weight: name for name, weight in self._model.named_parameters()}
        trained = {name for partition in partitions for name in partition.shapes}
        untrained = {
            name: (whole_shape(weight), zero_state.untrained_share(weight, stage, ranks))
            for weight, name in names.items()
            if name not in trained
        }
        return RankShard(
            token, stage, ranks.rank, ranks.size, partitions, self._named_groups(optimizer), names, untrained
        )

    def trains(self, model: nn.Module) -> bool:
        return model is self._model and self.zero.shards is not None

    def whole(self, weight: nn.Parameter) -> Tensor:
        return weights.whole(weight)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *, strict: bool) -> None:
        with zero_state.loading_module_by_module(self._model):
            self._model.load_state_dict(state_dict, strict=strict)
        if self.zero.optimizer:
            self.zero.optimizer.weights_changed = True

    def load_optimizer(self, original: Optimizer, saved: OptimizerState) -> None:
        """The original takes the hyper-parameters, and its twin the state."""
        assert self.zero.optimizer
        resuming.load_whole(original, OptimizerState(saved.groups))
        shards.load_state(self.zero.optimizer.engine, self.zero.optimizer.names, saved.state, self._notices)

    def load_masters(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.zero.optimizer
        zero_state.load_masters(self.zero.optimizer, checkpoint)

    def _named_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        names = resuming.parameter_names(self._model, optimizer)
        return [group | {"params": members} for group, members in zip(optimizer.param_groups, names, strict=True)]

    @contextmanager
    def _collecting(self) -> Iterator[zero_state.Collector]:
        collector = zero_state.Collector(Spill(self._scratch, _SAVE_IN_MEMORY), self._ranks.rank)
        yield collector
        with self._ranks.failing_together():
            collector.finish()
