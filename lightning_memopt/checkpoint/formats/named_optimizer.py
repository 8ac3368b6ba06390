"""An optimizer's state dict in the forms that DCP leaves: by name, flattened, or by position."""

from collections.abc import Mapping
from typing import Any

from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.plain import loaded
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.errors import UnknownCheckpointError, listed

_GROUPS, _STATE = "param_groups.", "state."


def read(saved: Mapping[str, Any]) -> OptimizerState:
    groups = saved["param_groups"]
    keys = {str(key): key for group in groups for key in group["params"]}  # DCP turns positions into strings
    state = saved.get("state") or {}
    if strangers := [str(key) for key in state if str(key) not in keys]:
        raise UnknownCheckpointError(
            f"its optimizer has state for {listed(strangers)}, which is in none of its groups."
        )
    has_names = all(isinstance(key, str) for key in keys.values())
    return lightning.stored_optimizer(
        {"state": {keys[str(key)]: entries for key, entries in state.items()}, "param_groups": groups},
        [list(group["params"]) for group in groups] if has_names else None,
    )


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
