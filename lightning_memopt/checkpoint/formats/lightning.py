"""Ordinary Lightning files: one `torch.save` of a dict.

We add one key, `memopt`, which names the parameters that `optimizer_states` only numbers.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from omegaconf import Container, OmegaConf
from torch import Tensor

from lightning_memopt._atomic import atomic_write
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor
from lightning_memopt.errors import CheckpointError

KEY = "memopt"
VERSION = 1


def note_parameter_names(checkpoint: dict[str, Any], names: list[list[list[str]]]) -> None:
    """`names` has, for each optimizer and each of its groups, the parameters in order."""
    checkpoint.setdefault(KEY, {}).update(version=VERSION, parameter_names=names)


def own_section(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    section = checkpoint.get(KEY, {})
    if section.get("version", VERSION) > VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {section['version']}, and this release reads up to {VERSION}. "
            "Upgrade lightning-memopt."
        )
    return section


def by_name(state_dict: Mapping[str, Any], names: list[list[str]]) -> OptimizerState:
    """Names the parameters of an optimizer's `state_dict`."""
    groups = state_dict["param_groups"]
    saved, expected = [len(group["params"]) for group in groups], [len(group) for group in names]
    if saved != expected:
        raise CheckpointError(
            f"The checkpoint's optimizer has groups of {saved} parameters, and this run's has {expected}."
        )
    shaped = {key for entries in state_dict["state"].values() for key in entries if getattr(entries[key], "ndim", 0)}
    named = OptimizerState([{**group, "params": list(members)} for group, members in zip(groups, names, strict=True)])
    for group, members in zip(groups, names, strict=True):
        for position, name in zip(group["params"], members, strict=True):
            if entries := state_dict["state"].get(position):
                named.state[name] = {
                    key: InMemory(value) if _is_moment(key, value, shaped) else value for key, value in entries.items()
                }
    return named


def _is_moment(key: str, value: Any, shaped: set[str]) -> bool:
    """The moments of a 0-d parameter look like step counts. Those of other parameters, under the same key, do not."""
    return isinstance(value, Tensor) and (key in shaped or key.startswith(("exp_avg", "momentum_buffer")))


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


def write(checkpoint: Mapping[str, Any], url: str) -> None:
    """Writes atomically, and with no second copy in memory, to a path or an fsspec URL."""
    checkpoint = {
        key: _without_omegaconf(value) if key.endswith("hyper_parameters") else value
        for key, value in checkpoint.items()
        if not (isinstance(value, type) and issubclass(value, Container))  # `hparams_type`
    }
    filesystem, path = fsspec.url_to_fs(url)
    if isinstance(filesystem, LocalFileSystem):
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)
    else:
        with filesystem.transaction, filesystem.open(path, "wb") as file:
            torch.save(checkpoint, file)


def _without_omegaconf(value: Any) -> Any:
    """`weights_only=True` refuses Hydra's containers."""
    if isinstance(value, Container):
        return OmegaConf.to_container(value, resolve=True)
    if type(value) is dict:
        return {key: _without_omegaconf(item) for key, item in value.items()}
    return type(value)(map(_without_omegaconf, value)) if type(value) in (list, tuple) else value
