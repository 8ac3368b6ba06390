"""Saves a run: as one ordinary file from rank 0, or as a folder of every rank's shards."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import (
    base_io,
    callbacks_of,
    checkpoint_folder,
    has_async_io,
    has_default_io,
    repeats_step_as_last,
    users_hooks,
)
from lightning_memopt._compat.scoped import attributes, methods
from lightning_memopt.checkpoint import folders, frozen
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.paths import as_path, identity
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.device.random import random_state
from lightning_memopt.device.relocation import Spill
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.errors import CheckpointError, ConfigurationError, listed
from lightning_memopt.optim.parameters import parameter_names
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, on_first_rank, with_full_tensors
from lightning_memopt.parallel.zero.interface import Activity, Job, ShardedSave
from lightning_memopt.session import Session
from lightning_memopt.trainer import probing
from lightning_memopt.trainer.background import Background
from lightning_memopt.trainer.callbacks import folders_of
from lightning_memopt.trainer.model_checkpoints import ModelCheckpoints
from lightning_memopt.trainer.run import Run
from lightning_memopt.trainer.staging import note_as_copy
from lightning_memopt.trainer.writing import Writing

_SAVING = "Saving a checkpoint"
_IN_MEMORY = 1 << 22  # bytes; the rest of a checkpoint waits in mapped files


class Saver:
    """Lives as long as the strategy: `save_checkpoint` may follow `fit`, or a `test` after it."""

    run: Run  # the current or latest one

    def __init__(self, *, sharded: bool) -> None:
        self._is_sharded = sharded
        self._trainable_only = self._is_later = self._is_twin = self._merges = False  # of the save under way
        self._is_training = False
        self._is_shared: dict[str, bool] = {}  # by folder
        self._fingerprints: dict[str, str] = {}
        self._written: set[Hashable] = set()
        self._fit: Run | None = None  # the latest, which has the optimizers' state

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Saver, sharded=self._is_sharded), ()

    def follow(self, run: Run) -> None:
        self.run, self._fingerprints, self._is_shared = run, {}, {}
        self._writing = Writing(run, self._written)
        self._fit = run if run.is_fitting else self._fit
        if self._is_sharded and not has_default_io(run.trainer):
            raise ConfigurationError(
                "sharded_checkpoints=True cannot use a CheckpointIO plugin other than AsyncCheckpointIO. Remove one of "
                "the two."
            )

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Surrounds a `fit`, from before its set-up. Saves go to the background only between `start` and `finish`."""
        trainer, background = self.run.trainer, self.background
        adapter = ModelCheckpoints(background, self.saving_for)
        with ExitStack() as stack:
            stack.callback(self._writing.space.close)
            stack.callback(background.close)
            stack.callback(setattr, self, "_is_training", False)
            for callback in callbacks_of(trainer, "ModelCheckpoint"):
                if not getattr(callback, "saves_shards", False):
                    stack.enter_context(adapter.adapting(trainer, callback))
            if has_async_io(trainer):
                save = partial(self._save_later, trainer.save_checkpoint)
                stack.enter_context(methods(trainer, save_checkpoint=save))
            yield

    def prepare_folders(self) -> None:
        """Raises unless the callbacks can save, and removes what killed runs have left."""
        trainer, ranks = self.run.trainer, self.run.ranks
        for callback in callbacks_of(trainer, "ModelCheckpoint") if has_default_io(trainer) else ():
            if (callback.save_top_k or callback.save_last) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                by_all = (self._is_sharded or getattr(callback, "saves_shards", False)) and self.run.session.is_sharded
                probing.require_writable(checkpoint_folder(callback, trainer), ranks.rank, ranks.gather, by_all=by_all)
        if ranks.rank == 0:
            with suppress(OSError):  # a plugin may have its own way to its store
                for folder in folders_of(trainer, *trainer.checkpoint_callbacks):
                    folders.remove_leftovers(folder)

    @property
    def has_run(self) -> bool:
        return hasattr(self, "run")

    def has_written(self, file: Path) -> bool:
        return identity(file) in self._written

    def as_shards(self, trainable_only: bool) -> AbstractContextManager[None]:
        return attributes(self, _is_sharded=True, _trainable_only=trainable_only, _is_later=self._is_training)

    @property
    def _trained(self) -> Session | None:
        """Is the session that trained the current model, if one has."""
        return self._fit.session if self._fit and self._fit.session.job.model is self.run.session.job.model else None

    @property
    def _writes_shards(self) -> bool:
        # A later run that shards the weights anew has not the layout of the optimizer's state.
        is_resharded = self.run is not self._fit and self.run.is_open and self.run.session.backend.has_sharded_weights
        return bool(self._is_sharded and self._trained and self._trained.is_sharded and not is_resharded)

    # The background

    @property
    def background(self) -> Background:
        return self._writing.background

    def start(self) -> None:
        self._is_training = True
        trainer, session = self.run.trainer, self.run.session
        is_merging = any(getattr(callback, "saves_shards", False) for callback in trainer.checkpoint_callbacks)
        if (is_merging or has_async_io(trainer)) and (session.is_sharded or self.run.ranks.rank == 0):
            self._writing.space.warm(session.state_bytes() * 3 // 4)  # without the gradients

    def check(self) -> None:
        """Raises if a write has failed. Like `wait` and `finish` it needs every rank while one is pending."""
        if self.background.pending:
            self.run.session.backend.serve_all_gathers(Activity.PAUSED)
            self.background.check()

    def wait(self) -> None:
        if self.background.pending:
            self.run.session.backend.serve_all_gathers(Activity.PAUSED)
            self.run.ranks.barrier(_SAVING)
            self.background.wait()

    def finish(self) -> None:
        self._is_training = False
        self.wait()

    def saving_for(self, callback: Any, url: str) -> AbstractContextManager[None]:
        """ModelCheckpoint's `last` does not wait for the write of the same step, or each save would stall for one."""
        is_twin = len(self.background.pending) == 1 and repeats_step_as_last(callback, self.run.trainer, url)
        if not is_twin:
            self.wait()
        return attributes(self, _is_twin=is_twin)

    def _save_later(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Surrounds `Trainer.save_checkpoint`, which gathers the state before the strategy hears of the path."""
        if not self._is_twin:
            self.wait()
        has_options = kwargs.get("storage_options", args[1] if len(args) > 1 else None) is not None
        merges = self._is_training and not (self._is_sharded or has_options) and self._can_merge_into(filepath)
        with attributes(self, _is_later=self._is_training, _is_sharded=self._is_sharded or merges, _merges=merges):
            save(filepath, *args, **kwargs)

    def _can_merge_into(self, url: Any) -> bool:
        """Gathering would stall training, so an ordinary file is merged from shards where nobody can tell."""
        trainer, ranks, session = self.run.trainer, self.run.ranks, self.run.session
        if not (session.is_sharded and ranks.size > 1 and has_default_io(trainer)):
            return False
        hooks = users_hooks(trainer, ["on_save_checkpoint"]) or callbacks_of(trainer, "WeightAveraging")
        if hooks or any(buffer.is_quantized or buffer.is_sparse for buffer in session.job.model.buffers()):
            return False
        session.backend.serve_all_gathers(Activity.PAUSED)
        ranks.barrier(_SAVING)
        if (folder := ranks.gather(str(as_path(url).absolute().parent))[0]) not in self._is_shared:
            self._is_shared[folder] = False
            with suppress(CheckpointError):
                probing.require_writable(folder, ranks.rank, ranks.gather, by_all=True)
                self._is_shared[folder] = True
        return self._is_shared[folder]

    # Lightning's dict

    def state_dict(self) -> dict[str, Any]:
        session = self.run.session
        job, trained = session.job, self._trained or session
        if not (session.is_spread or trained.is_spread):
            return job.model.state_dict()
        session.backend.serve_all_gathers(Activity.PAUSED)
        job.ranks.barrier(_SAVING)
        if self._writes_shards:  # the Parameters stand for themselves until `save`
            entries = job.model.state_dict(keep_vars=True)
            return {name: value.detach() if type(value) is Tensor else value for name, value in entries.items()}
        backend = session.backend if self.run.is_open and session.backend.has_sharded_weights else trained.backend
        with gathering(job) as gatherer, job.placements.full_views():
            return gatherer.state_dict(job.model, backend.saved_value)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """Returns None unless it is spread over ranks."""
        if not (self._fit and self._fit.session.is_spread):
            return None
        if self._writes_shards:
            return optimizer.state_dict()
        with gathering(self._fit.session.job) as gatherer:
            return gatherer.optimizer_state(optimizer)

    # Files

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        trainer, ranks, job = self.run.trainer, self.run.ranks, self.run.session.job
        ranks.barrier(_SAVING)
        if not self._is_twin:
            self.wait()
        if "optimizer_states" in checkpoint:
            names = [parameter_names(job.model, optimizer) for optimizer in trainer.optimizers]
            lightning_format.note(checkpoint, parameter_names=names, **self._progress())
            if (session := self._trained or self.run.session).options.memory_budget:
                sharding = {
                    name: getattr(session.settings, name) for name in ("stage", "offload", "resident", "group_size")
                }
                lightning_format.note(checkpoint, sharding=sharding | {"budget": session.budget})
        if self._trainable_only:
            with job.placements.full_views():
                frozen.leave_out(checkpoint, job.model, self._fingerprints)
        if self._writes_shards:
            self._write_shards(checkpoint, path)
            return
        if self.run.session.is_spread:
            with gathering(job) as gatherer:
                checkpoint = gatherer.with_full_tensors(checkpoint)  # what hooks and callbacks have added
        self._writing.file(checkpoint, path, storage_options, later=self._is_later)

    def _progress(self) -> dict[str, Any]:
        run, job = self.run, self.run.session.job
        if not (self._fit and self._fit.progress):
            return {"random_states": run.ranks.gather_replicas(random_state(job.device))}
        has_gradients = run is self._fit and (run.is_open or not run.session.is_spread)  # those go with the run
        with gathering(job) as gatherer:
            return self._fit.progress.as_saved(gatherer.keep, has_gradients=has_gradients)

    def remove(self, url: Any) -> None:
        trainer, is_first = self.run.trainer, self.run.ranks.rank == 0
        if is_first and has_default_io(trainer):
            self.background.then(partial(folders.remove, as_path(url).absolute()))
        elif is_first:
            self.background.then(partial(base_io(trainer).remove_checkpoint, url))

    def _write_shards(self, checkpoint: dict[str, Any], url: Any) -> None:
        session, token = self._trained, self.run.ranks.gather(uuid.uuid4().hex)[0]
        assert session
        self._require_no_partial_weights(checkpoint["state_dict"])
        files = session.backend.rank_files(ShardedSave(checkpoint, self.run.trainer.optimizers, token))
        self._writing.shards(files, url, later=self._is_later, merging=self._merges)

    def _require_no_partial_weights(self, state_dict: Mapping[str, Any]) -> None:
        job = self.run.session.job
        with job.placements.full_views():
            shapes = {name: each.shape for name, each in job.model.named_parameters() if job.placements.cut_of(each)}
        if computed := [
            name
            for name, shape in shapes.items()
            if type(value := state_dict.get(name)) is Tensor and value.shape != shape
        ]:
            raise CheckpointError(
                f"A hook computed {listed(computed)} from tensor-parallel shards. In a sharded save, "
                "`on_save_checkpoint` can drop or rename the weights of Megatron's layers, but not read them."
            )


class Gatherer:
    """Keeps full tensors on rank 0 as they arrive. A failure waits for the end, since other ranks keep sending."""

    def __init__(self, spill: Spill, rank: int) -> None:
        self._spill, self._rank = spill, rank
        self.failure: CheckpointError | None = None

    def state_dict(self, model: nn.Module, value_of: Callable[[nn.Parameter], Tensor]) -> dict[str, Any]:
        state_dict = model.state_dict(keep_vars=True)
        kept: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
        for name, value in state_dict.items():
            if isinstance(value, nn.Parameter):
                if value not in kept:
                    kept[value] = self.keep(value_of(value))
                state_dict[name] = kept[value]
            elif isinstance(value, Tensor):
                state_dict[name] = value.detach()
        return state_dict

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        def full(value: Any) -> Any:
            return self.keep(on_first_rank(value)) if isinstance(value, ShardedTensor) else value

        state_dict = optimizer.state_dict()
        state = {
            position: mapped(entries, full)
            for position, entries in sorted(
                state_dict["state"].items(), key=lambda item: (type(item[0]) is not int, item[0])
            )
        }
        return {**state_dict, "state": state}

    def with_full_tensors(self, value: Any) -> Any:
        kept: dict[Any, Tensor] = {}

        def gather(tensor: ShardedTensor) -> Tensor:
            if (key := (tensor.shard, tensor.view_of_full)) not in kept:
                kept[key] = self.keep(tensor.full_tensor())
            return kept[key]

        return with_full_tensors(value, gather)

    def keep(self, tensor: Tensor) -> Tensor:
        if self._rank == 0 and is_on_file(tensor):
            return tensor
        if self._rank == 0 and not self.failure:
            try:
                return note_as_copy(self._spill.keep(tensor))
            except CheckpointError as error:
                self.failure = error
        return tensor.to("meta")


@contextmanager
def gathering(job: Job) -> Iterator[Gatherer]:
    yield (gatherer := Gatherer(Spill(job.scratch, _IN_MEMORY), job.ranks.rank))
    with job.ranks.failing_together():
        if gatherer.failure:
            raise gatherer.failure
