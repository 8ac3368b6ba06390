"""Connects one run of the Trainer to ZeRO. Importing this module imports DeepSpeed."""

from collections.abc import Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import LightningModule, Trainer, not_broadcasting
from lightning_memopt._notices import Notices
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.formats.deepspeed_writer import RankShard
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.parallel.data.deepspeed import shards, weights
from lightning_memopt.parallel.data.deepspeed.zero import Zero
from lightning_memopt.parallel.data.settings import ZeroSettings
from lightning_memopt.parallel.layout import full_shape, weight_names
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.tensor.weights import Splits
from lightning_memopt.trainer import resuming, zero_checks, zero_state, zero_trainer
from lightning_memopt.trainer.gather import Gatherer
from lightning_memopt.trainer.zero_step import ZeroStep


class ZeroRun:
    def __init__(
        self,
        settings: ZeroSettings,
        model: LightningModule,
        ranks: Ranks,
        splits: Splits,
        device: torch.device,
        notices: Notices,
        scratch: Path,
    ) -> None:
        self.zero = Zero(settings, model, ranks, device, notices)
        self.step: ZeroStep | None = None
        self._model, self._ranks, self._notices, self._scratch = model, ranks, notices, scratch
        self._splits = splits
        self._adaptations = ExitStack()

    def true_shapes(self) -> AbstractContextManager[None]:
        return weights.true_shapes(self._model)

    def setting_up(self) -> AbstractContextManager[None]:
        """At stage 3 the weights are on the host or empty, where NCCL cannot broadcast them. Partitioning does it."""
        names = [name for name, _ in self._model.named_parameters() if self.zero.settings.stage == 3]
        return not_broadcasting(self._model, names) if names else nullcontext()

    def start(self, trainer: Trainer, blocks: list[nn.Module], *, fitting: bool) -> None:
        if fitting:
            zero_checks.check_trainer(trainer, self._model, trainer.optimizers, self.zero.settings)
        self.zero.start(blocks, trainer.optimizers[0] if fitting else None)
        self._adaptations.enter_context(zero_trainer.adapted(trainer, self.zero))
        if self.zero.optimizer:
            copies = set(filter(self._splits.is_copy, self._model.parameters()))
            self.step = ZeroStep(self.zero.optimizer, self._model, trainer.precision_plugin, copies, self._notices)

    def close(self, *, in_step: bool) -> None:
        self.step = None
        self._adaptations.close()
        self.zero.close(self._scratch, in_step=in_step)

    def state_dict(self, gatherer: Gatherer) -> dict[str, Any]:
        masters = self.zero.shards.masters() if self.zero.shards else {}
        return gatherer.state_dict(self._model, partial(zero_state.saved_value, masters=masters))

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Its moments are stored tensors, which all ranks must read together."""
        assert self.zero.shards
        state = OptimizerState(self._named_groups(optimizer), self.zero.shards.state())
        return lightning_format.by_position(state, lambda stored: stored)

    def own_shard(self, optimizer: Optimizer, saved: Container[nn.Parameter], token: str) -> RankShard:
        """Of the weights that are not trained, it has those in `saved`."""
        assert self.zero.shards
        if self.zero.optimizer:
            self.zero.optimizer.adopt_changed_weights()
        stage, ranks, partitions = self.zero.settings.stage, self._ranks, self.zero.shards.flat_partitions()
        names = weight_names(self._model)
        trained = {name for partition in partitions for name in partition.shapes}
        return RankShard(
            token=token,
            stage=stage,
            rank=ranks.data.rank,
            world_size=ranks.data.size,
            partitions=partitions,
            groups=self._named_groups(optimizer),
            names=names,
            untrained={
                name: (full_shape(weight), zero_state.untrained_share(weight, stage, ranks))
                for weight, name in names.items()
                if name not in trained and weight in saved
            },
            tensor_rank=ranks.tensor.rank,
            tensor_size=ranks.tensor.size,
            splits={name: split for weight, name in names.items() if (split := self._splits.of(weight))},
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

    def load_masters(self, saved: Mapping[str, Any]) -> None:
        assert self.zero.optimizer
        zero_state.load_masters(self.zero.optimizer, saved)

    def _named_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        names = resuming.parameter_names(self._model, optimizer)
        return [group | {"params": members} for group, members in zip(optimizer.param_groups, names, strict=True)]
