"""Loads a checkpoint of any format into a run, of which each rank reads only what it will hold."""

import copy
import hashlib
import os
import pickle
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer, has_default_io
from lightning_memopt.checkpoint import arrays, checksums, configs, detection, frozen, torch_reader, verification
from lightning_memopt.checkpoint.checksums import Checksum
from lightning_memopt.checkpoint.files import RemoteFile, reading, starts_with
from lightning_memopt.checkpoint.folders import local_path
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.plain import classes_in, loaded
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.torch_reader import ZIP_MAGIC
from lightning_memopt.device import state_files
from lightning_memopt.device.paging import PagingOut
from lightning_memopt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    UntrustedCheckpointError,
    listed,
)
from lightning_memopt.optim.parameters import parameter_names
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.shared_reading import ReadTogether
from lightning_memopt.trainer.callbacks import folders_of
from lightning_memopt.trainer.optimizer_state import FullShape, raise_if_any, restore_optimizers
from lightning_memopt.trainer.run import Run

_HOW_TO_TRUST = "If you trust it, pass weights_only=False to `fit`, or trust_checkpoint=true to `memopt train`."


def checkpoint(run: Run, url: Any, weights_only: bool | None, is_trusted: Callable[[Path], bool]) -> dict[str, Any]:
    """Pickled objects are built only under `weights_only=False`, or from a file that this strategy has written."""
    if run.ranks.tensor.size == 1:  # else the layers must be split first
        run.plan()  # under ZeRO a rank loads only its shard
    with naming_a_whole_one(url, run.trainer, run.ranks):
        if (path := local_path(url)) and has_default_io(run.trainer):
            return _from_path(run, url, path, weights_only, is_trusted)
        verify_for_plugin(url, run.ranks)
    return configs.as_data(lightning.load_with_plugin, run.trainer.strategy.checkpoint_io, url, weights_only)


def _from_path(
    run: Run, url: Any, path: Path, weights_only: bool | None, is_trusted: Callable[[Path], bool]
) -> dict[str, Any]:
    with run.ranks.failing_together():
        try:
            with reading(path):
                reader, location = detection.locate(path)
        except MissingCheckpointError:
            raise MissingCheckpointError(f"Checkpoint file not found: {url}. {path} does not exist.") from None
        if weights_only is None and is_trusted(location):  # as for the tuners, and for "best"
            weights_only = False
        is_archive = reader is lightning_format.read and starts_with(location, ZIP_MAGIC)
        # The kernel refuses `torch.load` a mapping that is larger than the machine's memory.
        is_archive = is_archive and location.stat().st_size < psutil.virtual_memory().total
        state = None if is_archive else detection.open_checkpoint(location)
        checksums = state._checksums if state else verification.checksums_of_file(location)
    verify_together(checksums, run.ranks)
    with run.ranks.failing_together():
        if is_archive:
            try:
                with reading(location), arrays.allowed():
                    # As Lightning loads it, so that `add_safe_globals` holds. Mapping it reads no tensor.
                    load = partial(configs.as_data, torch.load, location, "cpu", weights_only=weights_only)
                    if "loops" in (checkpoint := load(mmap=True)):
                        return checkpoint if run.session.is_sharded or run.session.budget else load()
            except pickle.UnpicklingError as error:
                if weights_only is False:
                    raise
                _require_objects_to_be_hyper_parameters(location, error)
        state = state or detection.open_checkpoint(location)
        if weights_only is False:
            state._unpickle_unknown_objects()
    for key, classes in state.unknown_objects.items():
        run.notices.say(
            key,
            f"The checkpoint's `{key}` holds objects of {listed(classes)}, of which only the class names are "
            f"loaded. {_HOW_TO_TRUST}",
        )
    checkpoint = as_lazy_checkpoint(state)
    ranks = state.topology.get("world_size")
    lightning_format.note(checkpoint, world_size=ranks and ranks // state.topology.get("tensor_parallel", 1))
    return checkpoint


def _require_objects_to_be_hyper_parameters(path: Path, refusal: pickle.UnpicklingError) -> None:
    """A run has built its module already, so it can do without the objects that the module was built from."""
    needed = [value for key, value in torch_reader.load(path).items() if not configs.HYPER_PARAMETERS.search(str(key))]
    if classes := classes_in(needed):
        raise UntrustedCheckpointError(
            f"{path} holds objects of {listed(classes)}, and unpickling can run any code. {_HOW_TO_TRUST}"
        ) from refusal


@contextmanager
def _paging_out(run: Run, saved: Any) -> Iterator[None]:
    with PagingOut(saved) if run.session.budget else nullcontext(), state_files.loading():
        yield


def weights(run: Run, checkpoint: Mapping[str, Any], *, strict: bool) -> None:
    job, saved = run.session.job, checkpoint["state_dict"]
    model, placements = job.model, job.placements
    left_out = frozen.left_out(checkpoint)
    run.resumed_sharding = lightning_format.own_section(checkpoint).get("sharding") or {}
    run.session.materialize()
    with placements.full_views.local():
        frozen.require_same_base(checkpoint, model, run.session.full_value)
        if left_out or any(map(placements.is_part, model.parameters())) or _is_lazy(saved):
            saved = with_ties(model, saved)
            if strict:
                require_fitting(model, saved, placements.full_shape, may_lack=left_out)
            sharded = {name for name, weight in model.named_parameters(remove_duplicate=False) if shard_of(weight)}
            saved, strict = (
                {
                    name: LazyTensor(ReadTogether(value.stored, job.device))
                    if isinstance(value, LazyTensor) and run.ranks.size > 1 and name not in sharded
                    else value
                    for name, value in saved.items()
                }
                | placements.cut_weights(model, saved),
                False,
            )
        with _paging_out(run, saved):
            model.load_state_dict(saved, strict=strict)


def optimizers(run: Run, checkpoint: Mapping[str, Any]) -> None:
    section, session = lightning_format.own_section(checkpoint), run.session
    model, placements = session.job.model, session.job.placements

    def load(states: Mapping[Optimizer, OptimizerState]) -> None:
        own = {optimizer: placements.cut_moments(model, saved) for optimizer, saved in states.items()}
        saved = checkpoint.get("current_model_state", checkpoint["state_dict"])  # WeightAveraging moves them
        session.backend.load_optimizers(own, {**saved, **placements.cut_weights(model, saved)})

    with placements.full_views.local(state=True), _paging_out(run, checkpoint):
        if session.budget and not session.is_sharded and not _is_lazy(checkpoint["state_dict"]):
            # Under ZeRO a rank copies its shard out of the mapped file. Any other optimizer would keep the mapping.
            checkpoint = {**checkpoint, "optimizer_states": copy.deepcopy(checkpoint["optimizer_states"])}
        if _loads_as_it_is(run, checkpoint):
            for optimizer, state in zip(run.trainer.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)  # whatever form the optimizer gave its state
        else:
            restore_optimizers(run.trainer, checkpoint, load, placements.full_shape, run.notices)
    if "loops" in checkpoint and run.progress:
        run.progress.resume_from({"world_size": len(section.get("random_states", []))} | section)


def _loads_as_it_is(run: Run, checkpoint: Mapping[str, Any]) -> bool:
    """Tells whether it is an ordinary file with the parameters in this run's order, and each rank needs all of it."""
    if run.session.is_sharded or run.ranks.tensor.size > 1 or _is_lazy(checkpoint["state_dict"]):
        return False
    live = [parameter_names(run.session.job.model, optimizer) for optimizer in run.trainer.optimizers]
    return lightning_format.own_section(checkpoint).get("parameter_names", live) == live


def _is_lazy(state_dict: Mapping[str, Any]) -> bool:
    return any(isinstance(value, LazyTensor) for value in state_dict.values())


def verify_together(wanted: Iterable[Checksum], ranks: Ranks) -> None:
    """The ranks that see the same files share the reading, and damage is raised on all ranks."""
    wanted = list(dict.fromkeys(wanted))
    seen = ranks.gather(_identity({checksum.path for checksum in wanted}))
    peers = [rank for rank, identity in enumerate(seen) if identity == seen[ranks.rank]]
    with ranks.failing_together():
        checksums.verify(checksums.share_of(wanted, peers.index(ranks.rank), len(peers)))
    for checksum in wanted:
        checksum.accept()


def verify_for_plugin(url: Any, ranks: Ranks) -> None:
    """Verifies what a CheckpointIO is about to load, if it is a `torch.save` archive. The plugin may read others."""
    wanted: Iterable[Checksum] = ()
    with ranks.failing_together():
        if not os.fspath(url).startswith(("http://", "https://")):
            try:
                wanted = verification.checksums_of_file(local_path(url) or cast(Path, RemoteFile(os.fspath(url))))
            except DamagedCheckpointError:
                raise
            except (CheckpointError, ImportError, ValueError):
                pass
    verify_together(wanted, ranks)


@contextmanager
def naming_a_whole_one(url: Any, trainer: Trainer, ranks: Ranks) -> Iterator[None]:
    """Adds the newest whole checkpoint to the error about one that cannot be read. All ranks must fail together."""
    try:
        yield
    except (MissingCheckpointError, UntrustedCheckpointError):
        raise
    except CheckpointError as error:
        advice = None
        if ranks.rank == 0 and (path := local_path(url)):
            with suppress(OSError):
                places = folders_of(trainer, *trainer.checkpoint_callbacks)
                is_this_runs = path.parent.resolve() in map(Path.resolve, places)
                advice = verification.advice_for(path, places if is_this_runs else ())
        if advice := ranks.gather(advice)[0]:
            error.args = (f"{str(error).removesuffix('.')}. {advice}",)
        raise


def _identity(files: Iterable[Any]) -> str:
    """Equal for ranks that share a folder, and different for a node that has its own copy."""
    described = []
    for file in sorted(files):
        with suppress(OSError):  # reading it says why
            status = file.stat()
            described.append((str(file), status.st_ino, status.st_size, status.st_ctime_ns))
    return hashlib.sha256(repr(described).encode()).hexdigest()


def as_lazy_checkpoint(state: LogicalState) -> dict[str, Any]:
    checkpoint = lightning_format.as_checkpoint(state, LazyTensor)
    if "loops" not in checkpoint:  # not Lightning's, which would have left these out on purpose
        checkpoint = {"optimizer_states": [], "lr_schedulers": [], "global_step": 0} | checkpoint
    return loaded(checkpoint)


def with_ties(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Some formats keep one name of each tie. The model knows the others."""
    live = dict(model.named_parameters(remove_duplicate=False))
    by_weight = {live[name]: value for name, value in saved.items() if name in live}
    return {**{name: by_weight[weight] for name, weight in live.items() if weight in by_weight}, **saved}


def require_fitting(
    model: nn.Module, saved: Mapping[str, Any], full_shape: FullShape, may_lack: Container[str] = ()
) -> None:
    live = model.state_dict(keep_vars=True)
    shapes = {
        name: (list(saved[name].shape), list(full_shape(value)))
        for name, value in live.items()
        if name in saved and isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }
    problems = {
        "Missing from the checkpoint": [name for name in live if name not in saved and name not in may_lack],
        "Not in the model": [name for name in saved if name not in live],
        "Of another shape": [f"{name} ({has} for {needs})" for name, (has, needs) in shapes.items() if has != needs],
    }
    raise_if_any("the model", problems, "`ResumeFromShards(path, key_map=...)` renames or drops tensors.")
