"""Loads a checkpoint of any format into a run, of which each rank reads only what it will hold."""

import copy
import pickle
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import has_default_io
from lightning_memopt.checkpoint import arrays, configs, detection, frozen, objects, torch_reader, verification
from lightning_memopt.checkpoint.description import describing
from lightning_memopt.checkpoint.files import reading, starts_with
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.formats import torch_file
from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.paths import as_path, is_local, is_web_address
from lightning_memopt.checkpoint.plain import loaded, replaced
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.torch_reader import ZIP_MAGIC
from lightning_memopt.device import state_files
from lightning_memopt.device.paging import PagingOut
from lightning_memopt.errors import (
    MissingCheckpointError,
    listed,
)
from lightning_memopt.optim.parameters import parameter_names
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.shared_reading import Held, HeldFailure, ReadTogether
from lightning_memopt.trainer import verifying
from lightning_memopt.trainer.foreign import Fitter
from lightning_memopt.trainer.optimizer_state import full_shape, raise_if_any, restore_optimizers
from lightning_memopt.trainer.run import Run


def checkpoint(run: Run, url: Any, weights_only: bool | None, is_trusted: Callable[[Path], bool]) -> dict[str, Any]:
    """Pickled objects are built only under `weights_only=False`, or from a file that this strategy has written."""
    if run.ranks.tensor.size == 1:  # else the layers must be split first
        run.plan()  # under ZeRO a rank loads only its shard
    if is_web_address(url) or not has_default_io(run.trainer):
        with verifying.naming_a_whole_one(url, run.trainer, run.ranks):
            verifying.for_plugin(url, run.ranks)
        return configs.as_data(lightning.load_with_plugin, lightning.base_io(run.trainer), url, weights_only)
    with verifying.naming_a_whole_one(url, run.trainer, run.ranks):
        saved, unknown = _read(run, url, weights_only, is_trusted)
    objects.require_none_lost(saved, as_path(url), saved)
    for key, classes in unknown.items():
        run.notices.say(
            key,
            f"The checkpoint's `{key}` holds objects of {listed(classes)}, of which only the class names are "
            f"loaded. {objects.HOW_TO_TRUST}",
        )
    return saved


def _read(
    run: Run, url: Any, weights_only: bool | None, is_trusted: Callable[[Path], bool]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Also returns the classes of the objects that were left out, by key."""
    with run.ranks.failing_together(), reading(path := as_path(url)):
        try:
            reader, location = detection.locate(path)
        except MissingCheckpointError as error:
            raise MissingCheckpointError(f"Checkpoint file not found: {url}. {error}") from None
        is_ours = run.ranks.rank == 0 and is_trusted(location)  # as for the tuners, and for "best"
        is_archive = reader is torch_file.read and starts_with(location, ZIP_MAGIC)
        # The kernel refuses `torch.load` a mapping that is larger than the machine's memory.
        is_mapped = is_archive and is_local(location) and location.stat().st_size < psutil.virtual_memory().total
        needs_all = not (run.session.is_spread or run.session.budget)
        is_fetched = is_archive and not is_local(location) and needs_all
        state = None if is_mapped or is_fetched else detection.open_checkpoint(location)
        checksums = verification.checksums_of_file(location) if is_mapped else state._checksums if state else ()
    if weights_only is None and run.ranks.gather(is_ours)[0]:
        weights_only = False
    if is_local(location):  # from a store each byte is fetched once, and verified then
        verifying.ahead(checksums, run.ranks)
    with run.ranks.failing_together():
        if is_mapped and (saved := _mapped(location, weights_only, in_memory=needs_all)):
            return saved, {}
        if is_fetched and (fetched := _fetched(location, trusted=weights_only is False)):
            return fetched
        if state is None:
            state = detection.open_checkpoint(location)
            for checksum in state._checksums if is_mapped else ():
                checksum.accept()
        objects.restore_state(state, location, trusted=weights_only is False)
        with describing(location):
            if "loops" not in state.trainer:
                with run.session.job.placements.full_views():
                    state = Fitter(run.session.job.model, run.notices).fitted(state)[0]
            saved = as_lazy_checkpoint(state)
    ranks = state.topology.get("world_size")
    lightning_format.note(saved, world_size=ranks and ranks // state.topology.get("tensor_parallel", 1))
    return saved, state.unknown_objects


def _mapped(file: Path, weights_only: bool | None, *, in_memory: bool) -> dict[str, Any] | None:
    """Loads it as Lightning does, unless it is another trainer's or has objects. Mapping it reads no tensor."""
    load = partial(configs.as_data, torch.load, file, "cpu", weights_only=weights_only)
    try:
        with reading(file), arrays.allowed():
            if not isinstance(saved := load(mmap=True), dict) or "loops" not in saved:
                return None
            return load() if in_memory else saved
    except pickle.UnpicklingError:
        if weights_only is False:
            raise
        return None


def _fetched(file: Path, *, trusted: bool) -> tuple[dict[str, Any], dict[str, list[str]]] | None:
    """Returns what `torch.load` would, unless it is another trainer's. Each tensor is verified as it arrives."""
    with verification.naming_tensors_of(file).collecting():
        saved = torch_reader.load(file)
    if not isinstance(saved, dict) or "loops" not in saved:
        return None
    saved, unknown = objects.restored(saved, file, trusted=trusted)
    read = cache(lambda stored: stored.read())  # ties stay
    return replaced(saved, lambda leaf: read(leaf) if isinstance(leaf, StoredTensor) else leaf), unknown


@contextmanager
def _loading(run: Run, saved: Any) -> Iterator[None]:
    with (
        verifying.as_read(run.trainer, run.ranks),
        PagingOut(saved) if run.session.budget else nullcontext(),
        state_files.loading(),
    ):
        yield


def weights(run: Run, checkpoint: Mapping[str, Any], *, strict: bool) -> None:
    job, saved = run.session.job, checkpoint["state_dict"]
    model, left_out = job.model, frozen.left_out(checkpoint)
    run.resumed_sharding = lightning_format.own_section(checkpoint).get("sharding") or {}
    run.session.materialize()
    failure = HeldFailure()

    def to_read(name: str, value: Any, sharded: Container[str]) -> Any:
        if not isinstance(value, LazyTensor):
            return value
        held = Held(value.stored, failure)
        return LazyTensor(held if run.ranks.size == 1 or name in sharded else ReadTogether(held, job.device))

    with job.placements.full_views():
        frozen.require_same_base(checkpoint, model)
        sharded = {name for name, weight in model.named_parameters(remove_duplicate=False) if shard_of(weight)}
        if left_out or (sharded and run.ranks.tensor.size > 1) or _is_lazy(saved):
            saved = {name: to_read(name, value, sharded) for name, value in with_ties(model, saved).items()}
            if strict:
                require_fitting(model, saved, may_lack=left_out)
            strict = False
        with _loading(run, saved):
            with failure.holding():
                model.load_state_dict(saved, strict=strict)
            with run.ranks.failing_together():
                if failure.error:
                    raise failure.error


def optimizers(run: Run, checkpoint: Mapping[str, Any]) -> None:
    section, session = lightning_format.own_section(checkpoint), run.session
    stored = checkpoint.get("current_model_state", checkpoint["state_dict"])  # WeightAveraging moves the weights
    load = partial(session.backend.load_optimizers, weights=stored)
    with session.job.placements.full_views(), _loading(run, checkpoint):
        if session.budget and not session.is_sharded and not _is_lazy(checkpoint["state_dict"]):
            # Under ZeRO a rank copies its shard out of the mapped file. Any other optimizer would keep the mapping.
            checkpoint = {**checkpoint, "optimizer_states": copy.deepcopy(checkpoint["optimizer_states"])}
        if _loads_as_it_is(run, checkpoint):
            for optimizer, state in zip(run.trainer.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)  # whatever form the optimizer gave its state
        else:
            restore_optimizers(run.trainer, checkpoint, load, run.notices)
    if "loops" in checkpoint and run.progress:
        run.progress.resume_from({"world_size": len(section.get("random_states", []))} | section)


def _loads_as_it_is(run: Run, checkpoint: Mapping[str, Any]) -> bool:
    """Tells whether it is an ordinary file with the parameters in this run's order, and each rank needs all of it."""
    if run.session.is_spread or _is_lazy(checkpoint["state_dict"]):
        return False
    live = [parameter_names(run.session.job.model, optimizer) for optimizer in run.trainer.optimizers]
    return lightning_format.own_section(checkpoint).get("parameter_names", live) == live


def _is_lazy(state_dict: Mapping[str, Any]) -> bool:
    return any(isinstance(value, LazyTensor) for value in state_dict.values())


def as_lazy_checkpoint(state: LogicalState) -> dict[str, Any]:
    checkpoint = lightning_format.as_checkpoint(state, LazyTensor)
    if "loops" not in checkpoint:  # not Lightning's, which would have left these out on purpose
        checkpoint = {"optimizer_states": [], "lr_schedulers": [], "global_step": 0} | checkpoint
    section = lightning_format.own_section(checkpoint)
    if gradients := section.get("gradients"):
        lightning_format.note(checkpoint, gradients={name: LazyTensor(each) for name, each in gradients.items()})
    return loaded(checkpoint)


def with_ties(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Some formats keep one name of each tie. The model knows the others."""
    live = dict(model.named_parameters(remove_duplicate=False))
    by_weight = {live[name]: value for name, value in saved.items() if name in live}
    return {**{name: by_weight[weight] for name, weight in live.items() if weight in by_weight}, **saved}


def require_fitting(model: nn.Module, saved: Mapping[str, Any], may_lack: Container[str] = ()) -> None:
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
