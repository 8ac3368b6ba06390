"""Ordinary Lightning files: one `torch.save` of a dict.

We add one key, `memopt`. Among other things it names the parameters that `optimizer_states` only numbers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor

from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.plain import bounded, loaded
from lightning_memopt.checkpoint.state import OWN_KEY, LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError

KEY = OWN_KEY
# Version 1 has no "shuffle", "sampler_state" or "generator_state" in its position in the data.
# Version 2 has no DCP folders, and no checksums but those of `torch.save`'s format.
# Version 3 has no "sharding", and has OmegaConf's containers among the hyper-parameters as resolved dicts and lists.
VERSION = 4

_OWN_KEYS = ("pytorch-lightning_version", "loops", KEY)
_LIGHTNING_VERSION = "2.6.0"  # `load_from_checkpoint` needs one, and migrates what is older


class NewerFormatError(CheckpointError):
    """A later release has written it."""


def note(checkpoint: dict[str, Any], **entries: Any) -> None:
    checkpoint[KEY] = {**checkpoint.get(KEY, {}), "version": VERSION, **entries}


def own_section(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    section = checkpoint.get(KEY, {})
    if section.get("version", VERSION) > VERSION:
        raise NewerFormatError(
            f"Format version {section['version']} is newer than this release, which reads up to {VERSION}. "
            "Upgrade lightning-memopt."
        )
    return section


def parameter_names(checkpoint: Mapping[str, Any], index: int) -> list[list[str]] | None:
    """For each group of optimizer `index`, its parameters in order. None unless a hook has left them valid."""
    known = own_section(checkpoint).get("parameter_names", [])
    names = known[index] if index < len(known) else None
    groups = checkpoint["optimizer_states"][index]["param_groups"]
    return names if names and list(map(len, names)) == [len(group["params"]) for group in groups] else None


def wrote(saved: Any) -> bool:
    """Tells Lightning's dict from one of the user's own making, which may have a `state_dict` too."""
    return isinstance(saved, dict) and not saved.keys().isdisjoint(_OWN_KEYS)


def state_of(saved: Mapping[str, Any]) -> LogicalState:
    """Interprets Lightning's dict, which was read as data."""
    optimizers = [
        stored_optimizer(state_dict, parameter_names(saved, index))
        for index, state_dict in enumerate(saved.get("optimizer_states", []))
    ]
    trainer = {key: value for key, value in saved.items() if key not in ("state_dict", "optimizer_states")}
    topology = {"world_size": len(streams)} if (streams := own_section(saved).get("random_states")) else {}
    return LogicalState.of("Lightning", saved["state_dict"], trainer, optimizers=optimizers, topology=topology)


def stored_optimizer(state_dict: Mapping[str, Any], names: list[list[str]] | None) -> OptimizerState:
    """`by_name` for a `state_dict` that was read as data."""
    return by_name(bounded({key: state_dict[key] for key in ("state", "param_groups")}), names)


def by_name(state_dict: Mapping[str, Any], names: list[list[str]] | None) -> OptimizerState:
    """Names the parameters of an optimizer's `state_dict`."""
    groups, state = state_dict["param_groups"], state_dict["state"]
    named = OptimizerState([], has_names=names is not None)
    names = names or [[f"#{position}" for position in group["params"]] for group in groups]
    # The moments of a 0-d parameter look like step counts. Those of other parameters, under the same key, do not.
    shaped = {key for entries in state.values() for key, value in entries.items() if getattr(value, "shape", ())}

    def entry(key: str, value: Any) -> Any:
        is_moment = key in shaped or key.startswith(("exp_avg", "momentum_buffer"))
        return as_stored(value) if is_moment and isinstance(value, Tensor | StoredTensor) else loaded(value)

    for group, members in zip(groups, names, strict=True):
        named.groups.append({**loaded(group), "params": list(members)})
        for position, name in zip(group["params"], members, strict=True):
            if entries := state.get(position):
                named.state[name] = {key: entry(key, value) for key, value in entries.items()}
    return named


def by_position(optimizer: OptimizerState, read: Callable[[StoredTensor], Any]) -> dict[str, Any]:
    """The `state_dict` that a PyTorch optimizer loads, with `read(tensor)` for each stored tensor."""
    positions = {name: position for position, name in enumerate(name for group in optimizer.names for name in group)}
    return {
        "state": {
            position: {
                key: read(value) if isinstance(value, StoredTensor) else value
                for key, value in optimizer.state[name].items()
            }
            for name, position in positions.items()
            if name in optimizer.state
        },
        "param_groups": [
            {**group, "params": [positions[name] for name in group["params"]]} for group in optimizer.groups
        ],
    }


def as_checkpoint(state: LogicalState, read: Callable[[StoredTensor], Any]) -> dict[str, Any]:
    """Lightning's dict, with `read(tensor)` for each weight and moment."""
    checkpoint = {"pytorch-lightning_version": _LIGHTNING_VERSION, "epoch": 0, **state.trainer}
    checkpoint["state_dict"] = {name: read(tensor) for name, tensor in state.weights.items()} | state.extra_state
    if state.step is not None:
        checkpoint["global_step"] = state.step
    if state.optimizers:
        checkpoint["optimizer_states"] = [by_position(optimizer, read) for optimizer in state.optimizers]
        checkpoint.setdefault("lr_schedulers", [])
        names = [optimizer.names if optimizer.has_names else None for optimizer in state.optimizers]
        note(checkpoint, parameter_names=names)
    return checkpoint


def write(checkpoint: Mapping[str, Any], url: Any) -> None:
    """Writes atomically, and with no second copy in memory, to a path or an fsspec URL."""
    with replacing(as_path(url)) as file:
        _save(checkpoint, file)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields the file that is to become the ordinary checkpoint `path`."""
    if folders.is_unfinished(path):
        folders.remove(path)
    if path.is_dir():
        raise CheckpointError("it is a folder. Remove it, or save under another name.")
    folders.remove_abandoned(path.parent)
    with atomic_write(path) as file:
        yield file


def _save(checkpoint: Mapping[str, Any], file: IO[bytes]) -> None:
    """`torch.save` reports a failed write as an unexpected position in the archive. This raises the cause."""
    failures: list[Exception] = []

    def write(data: bytes) -> int:
        try:
            return file.write(data)
        except Exception as error:
            failures.append(error)
            raise

    has_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)  # also where the user has turned them off
    try:
        torch.save(checkpoint, SimpleNamespace(write=write, flush=file.flush))
    except RuntimeError:
        if failures:
            raise failures[0] from None
        raise
    finally:
        torch.serialization.set_crc32_options(has_checksums)
