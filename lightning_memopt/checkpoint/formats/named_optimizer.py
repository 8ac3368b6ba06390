"""An optimizer's state dict in the forms that DCP leaves: by name, flattened, or by position."""

from collections.abc import Mapping
from typing import Any

from lightning_memopt.checkpoint import description
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.plain import loaded
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.errors import UnknownCheckpointError, listed

_GROUPS, _STATE = "param_groups.", "state."


def read(saved: Mapping[str, Any]) -> OptimizerState:
    groups, state = saved.get("param_groups"), saved.get("state") or {}
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        raise UnknownCheckpointError(f"it has {description.of_value(saved)}, and no groups that list parameters")
    keys = {str(key): key for group in groups for key in group["params"]}  # DCP turns positions into strings
    if strangers := [str(key) for key in state if str(key) not in keys]:
        raise UnknownCheckpointError(f"it has state for {listed(strangers)}, which is in none of its groups")
    by_key = {keys[str(key)]: entries for key, entries in state.items()}
    optimizer = lightning.stored_optimizer({"state": by_key, "param_groups": groups}, _names(groups))
    if more := [str(key) for key in saved if key not in ("state", "param_groups")]:
        optimizer.caveats.append(f"Of the optimizer's state, {listed(more)} is left out.")
    return optimizer


def _names(groups: list[dict[str, Any]]) -> list[list[str]] | None:
    """An optimizer that was given named parameters lists their names beside their positions."""
    count = sum(len(group["params"]) for group in groups)
    for key in ("params", "param_names"):
        names = [list(group.get(key) or ()) for group in groups]
        if len({name for members in names for name in members if isinstance(name, str)}) == count:
            return names
    return None


def unflatten(entry: dict[Any, Any]) -> None:
    """Moves `state.NAME.KEY` and `param_groups.NAME.KEY` to an inner dict. Equal settings make a group."""
    settings: dict[str, dict[str, Any]] = {}
    for key in [key for key in entry if str(key).startswith(_GROUPS)]:
        name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
        settings.setdefault(name, {})[setting] = entry.pop(key)
    if not settings:
        return
    state: dict[str, dict[str, Any]] = {}
    for key in [key for key in entry if str(key).startswith(_STATE)]:
        parts = key.removeprefix(_STATE).split(".")
        at = next((at for at in reversed(range(1, len(parts))) if ".".join(parts[:at]) in settings), None)
        if at is not None:  # else it is a weight of a module that is called `state`
            state.setdefault(".".join(parts[:at]), {})[".".join(parts[at:])] = entry.pop(key)
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        own.pop("param_names", None)
        groups.setdefault(repr(sorted(loaded(own).items())), own | {"params": []})["params"].append(name)
    entry["optimizer"] = {"state": state, "param_groups": list(groups.values())}
