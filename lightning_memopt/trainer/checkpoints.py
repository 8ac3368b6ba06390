"""The strategy's side of saving and resuming."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._notices import Notices, listed
from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint import detection, folders
from lightning_memopt.checkpoint.files import reading, starts_with
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.torch_reader import ZIP_MAGIC
from lightning_memopt.errors import CheckpointError, ConfigurationError, MissingCheckpointError
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shared_reading import ReadTogether
from lightning_memopt.parallel.tensor.weights import Splits
from lightning_memopt.trainer import resuming, saving
from lightning_memopt.trainer.data_position import Progress, random_state
from lightning_memopt.trainer.gather import collecting

if TYPE_CHECKING:
    from lightning_memopt.trainer.zero_run import ZeroRun

_SAVING = "Saving a checkpoint"


class Checkpoints:
    """Lives as long as the strategy: `save_checkpoint` may follow `fit`, or a `test` after it."""

    trainer: Trainer
    ranks: Ranks
    _scratch: Path
    _splits: Splits  # of the current or latest run
    _fitted_splits: Splits

    def __init__(self, notices: Notices, *, sharded: bool) -> None:
        self._notices = notices
        self._is_sharded = sharded
        self._trainable_only = False
        self._fingerprints: dict[str, str] = {}
        self._written: set[tuple[int, ...]] = set()
        self._zero: ZeroRun | None = None  # of the current or latest run
        self._fitted: ZeroRun | None = None  # holds the optimizer state of the latest `fit`
        self.progress: Progress | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Checkpoints, sharded=self._is_sharded), (self._notices,)

    def begin_run(
        self, trainer: Trainer, ranks: Ranks, zero: "ZeroRun | None", splits: Splits, scratch: Path, *, fitting: bool
    ) -> None:
        if fitting or not self.has_run:
            self._fitted_splits = splits
        self.trainer, self.ranks, self._zero, self._splits, self._scratch = trainer, ranks, zero, splits, scratch
        self._fingerprints = {}
        if fitting:
            self._fitted, self.progress = zero, Progress(trainer, ranks, self._notices)
        if self._is_sharded and not self._has_default_io:
            raise ConfigurationError(
                "sharded_checkpoints=True cannot use a CheckpointIO plugin. Remove one of the two."
            )

    @property
    def has_run(self) -> bool:
        return hasattr(self, "ranks")

    @property
    def _model(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def _has_default_io(self) -> bool:
        return type(self.trainer.strategy.checkpoint_io) is lightning.package_of(self.trainer).plugins.TorchCheckpointIO

    # Saving

    def as_shards(self, trainable_only: bool) -> AbstractContextManager[None]:
        return attributes(self, _is_sharded=True, _trainable_only=trainable_only)

    @property
    def _training(self) -> "ZeroRun | None":
        """The run that holds a partitioned optimizer for this model."""
        return self._fitted if self._fitted and self._fitted.trains(self._model) else None

    @property
    def _sharding(self) -> "ZeroRun | None":
        """The run whose shards are to be written. Without a partitioned optimizer there are none."""
        return self._training if self._is_sharded else None

    def state_dict(self) -> dict[str, Any]:
        zero = self._training or self._zero
        if not zero and self.ranks.tensor.size == 1:
            return self._model.state_dict()
        self.ranks.barrier(_SAVING)
        if self._sharding:  # the parameters stand for themselves until `save`
            entries = self._model.state_dict(keep_vars=True)
            return {name: value.detach() if type(value) is Tensor else value for name, value in entries.items()}
        with collecting(self._scratch, self.ranks, self._splits) as gatherer:
            return zero.state_dict(gatherer) if zero else gatherer.state_dict(self._model, Tensor.detach)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """None unless it is spread over ranks."""
        if self._sharding:
            return optimizer.state_dict()
        if not self._fitted and self.ranks.tensor.size == 1:
            return None
        with collecting(self._scratch, self.ranks, self._fitted_splits) as gatherer:
            own = self._fitted.optimizer_state_dict(optimizer) if self._fitted else optimizer.state_dict()
            return gatherer.optimizer_state(optimizer, own)

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        self.ranks.barrier(_SAVING)
        names = [resuming.parameter_names(self._model, optimizer) for optimizer in self.trainer.optimizers]
        if "optimizer_states" in checkpoint:
            streams = self.ranks.gather(random_state(self.trainer.strategy.root_device))[:: self.ranks.tensor.size]
            position = self.progress and self.progress.position()
            lightning_format.note(checkpoint, parameter_names=names, random_states=streams, position=position)
        if self._trainable_only:
            self._leave_out_frozen(checkpoint)
        if zero := self._sharding:
            self._require_no_partial_weights(checkpoint["state_dict"])
            own_shard = partial(zero.own_shard, self.trainer.optimizers[0], _parameters_in(checkpoint))
            with self._splits.as_parts():
                saving.write_shards(checkpoint, path, self.ranks, own_shard)
            return
        with saving.writing(path, self.ranks):
            if self.ranks.rank == 0 and self._has_default_io and storage_options is None:
                lightning_format.write(checkpoint, os.fspath(path))
                if written := saving.local_path(path):
                    self._written.add(_identity(written))
            elif self.ranks.rank == 0:
                self.trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove(self, url: Any) -> None:
        if self.ranks.rank == 0 and self._has_default_io and (path := saving.local_path(url)):
            folders.remove(path)
        elif self.ranks.rank == 0:
            self.trainer.strategy.checkpoint_io.remove_checkpoint(url)

    def _whole(self, weight: nn.Parameter) -> Tensor:
        own = self._zero.whole(weight) if self._zero else weight.detach()
        return self._splits.joined(weight, own) if self._splits.is_part(weight) else own

    def _leave_out_frozen(self, checkpoint: dict[str, Any]) -> None:
        weights = self._model.named_parameters(remove_duplicate=False)
        self._fingerprints = {
            name: self._fingerprints.get(name) or resuming.fingerprint(self._whole(weight))
            for name, weight in weights
            if not weight.requires_grad
        }
        for name in self._fingerprints:
            checkpoint["state_dict"].pop(name, None)
        lightning_format.note(checkpoint, frozen=self._fingerprints)

    def _require_no_partial_weights(self, state_dict: Mapping[str, Any]) -> None:
        if computed := [
            name
            for name, weight in self._model.named_parameters()
            if type(value := state_dict.get(name)) is Tensor
            and value.shape == weight.shape != self._splits.full_shape(weight)
        ]:
            raise CheckpointError(
                f"A hook computed {listed(computed)} from partitioned weights, which are empty or partial. In a "
                "sharded save under zero_stage=3 or tensor_parallel, `on_save_checkpoint` can drop or rename weights "
                "but not read them."
            )

    # Resuming

    def load(self, url: Any, weights_only: bool | None) -> dict[str, Any]:
        """Pickled objects are built only under `weights_only=False`, or from a file that this strategy has written."""
        path = saving.local_path(url)
        if path is None or not self._has_default_io:
            return lightning.load_with_plugin(self.trainer.strategy.checkpoint_io, url, weights_only)
        with self.ranks.failing_together():
            try:
                with reading(path):
                    reader, location = detection.locate(path)
            except MissingCheckpointError:
                raise MissingCheckpointError(f"Checkpoint file not found: {url}. {path} does not exist.") from None
            if weights_only is None and _identity(location) in self._written:  # as for the tuners, and for "best"
                weights_only = False
            if reader is lightning_format.read and starts_with(location, ZIP_MAGIC):
                with reading(location):
                    # As Lightning loads it, so that `add_safe_globals` holds. Mapping it reads no tensor.
                    load = partial(torch.load, location, "cpu", weights_only=weights_only)
                    if "loops" in (checkpoint := load(mmap=True)):
                        # A rank under ZeRO copies out its share. Any other optimizer would keep the mapping.
                        return checkpoint if self._zero else load()
            state = detection.open_checkpoint(location)
            if weights_only is False:
                state._unpickle_unknown_objects()
        for key, classes in state.unknown_objects.items():
            self._notices.say(
                key,
                f"The checkpoint's `{key}` holds objects of {listed(classes)}, of which only the class names are "
                "loaded. If you trust it, pass weights_only=False.",
            )
        checkpoint = resuming.as_lazy_checkpoint(state)
        ranks = state.topology.get("world_size")
        lightning_format.note(checkpoint, world_size=ranks and ranks // state.topology.get("tensor_parallel", 1))
        return checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], *, strict: bool) -> None:
        model, saved = self._model, checkpoint["state_dict"]
        frozen = lightning_format.own_section(checkpoint).get("frozen", {})
        resuming.require_same_base(model, frozen, self._whole)
        if frozen or any(map(self._splits.is_part, model.parameters())) or _is_lazy(saved):
            saved = resuming.with_ties(model, saved)
            if strict:
                resuming.require_fitting(model, saved, may_lack=frozen)
            device, strict = self.trainer.strategy.root_device, False
            saved = {
                name: LazyTensor(ReadTogether(value.stored, device))
                if isinstance(value, LazyTensor) and self.ranks.size > 1
                else value
                for name, value in saved.items()
            } | self._splits.cut_weights(model, saved)
        if self._zero:
            self._zero.load_state_dict(saved, strict=strict)
        else:
            model.load_state_dict(saved, strict=strict)

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        section = lightning_format.own_section(checkpoint)
        if self._loads_as_it_is(checkpoint):
            for optimizer, state in zip(self.trainer.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)  # whatever form the optimizer gave its state
        else:
            resuming.restore_optimizers(self.trainer, checkpoint, self._load_optimizer, self._notices)
        if self._zero:
            saved = checkpoint.get("current_model_state", checkpoint["state_dict"])  # WeightAveraging moves them
            self._zero.load_masters({**saved, **self._splits.cut_weights(self._model, saved)})
        if "loops" in checkpoint and self.progress:
            self.progress.resume_from({"world_size": len(section.get("random_states", []))} | section)

    def _load_optimizer(self, optimizer: Optimizer, saved: OptimizerState) -> None:
        load = self._zero.load_optimizer if self._zero else resuming.load_whole
        load(optimizer, self._splits.cut_moments(self._model, saved))

    def _loads_as_it_is(self, checkpoint: Mapping[str, Any]) -> bool:
        """Whether it is an ordinary file with the parameters in this run's order, and each rank needs all of it."""
        if self._zero or self.ranks.tensor.size > 1 or _is_lazy(checkpoint["state_dict"]):
            return False
        live = [resuming.parameter_names(self._model, optimizer) for optimizer in self.trainer.optimizers]
        return lightning_format.own_section(checkpoint).get("parameter_names", live) == live


def _identity(file: Path) -> tuple[int, ...]:
    """Any write to the file changes this, and its writer cannot set it back."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _is_lazy(state_dict: Mapping[str, Any]) -> bool:
    return any(isinstance(value, LazyTensor) for value in state_dict.values())


def _parameters_in(checkpoint: Mapping[str, Any]) -> set[nn.Parameter]:
    """Wherever hooks have moved them."""
    leaves: list[Any] = []
    mapped(checkpoint, leaves.append)
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
