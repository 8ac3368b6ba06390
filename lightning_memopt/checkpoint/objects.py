"""Gives a run the objects that `unpickling` has only described, by the rules of `torch.load`."""

import io
import pickle
import tempfile
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint import arrays, configs, pickling, torch_writer
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.plain import Simplifier, classes_in, replaced
from lightning_memopt.checkpoint.state import LOST_OBJECTS, OWN_KEY, LogicalState
from lightning_memopt.checkpoint.unpickling import Global, StandIn
from lightning_memopt.errors import CheckpointError, MemOptError, UntrustedCheckpointError, listed

HOW_TO_TRUST = "If you trust it, pass weights_only=False to `fit`, or trust_checkpoint=true to `memopt train`."

_FACTORIES = {"dict": dict, "float": float, "int": int, "list": list, "long": int, "set": set}  # of a `defaultdict`


class _Refused(Exception):
    """Has the names of the classes."""


def restore_state(
    state: LogicalState, path: Path, *, trusted: bool, keys: Container[str] | None = None, advice: str = HOW_TO_TRUST
) -> None:
    """Undoes the simplifying of `state`, for the optimizers, the modules and these `keys` of `trainer`, or all."""
    trainer, extra_state, optimizers = state._as_read
    chosen = {key: value for key, value in trainer.items() if keys is None or key in keys}
    own = {"state_dict": extra_state, "optimizer_states": optimizers[: len(state.optimizers)]}
    entries, state.unknown_objects = restored(chosen | own, path, trusted=trusted, advice=advice)
    state.extra_state = entries.pop("state_dict")
    for optimizer, (groups, moments) in zip(state.optimizers, entries.pop("optimizer_states"), strict=True):
        optimizer.groups, optimizer.state = groups, moments
    state.trainer |= {OWN_KEY: Simplifier()(trainer.get(OWN_KEY, {}))} | entries  # without the note of what it lost
    require_none_lost(state.trainer, path, [*chosen, "state_dict", *["optimizer_states"] * bool(state.optimizers)])


def restored(
    checkpoint: Mapping[str, Any], path: Path, *, trusted: bool, advice: str = HOW_TO_TRUST
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Also returns, by key, the classes of objects that the run can do without, and that are left as names."""
    entries = {}
    unknown: dict[str, list[str]] = {}
    for key, value in checkpoint.items():
        try:
            entries[key] = _rebuilt(value, trusted)
        except _Refused as refusal:
            if configs.is_needed(key, checkpoint):
                raise UntrustedCheckpointError(
                    f"{path} holds objects of {listed(refusal.args)} under `{key}`, and unpickling can run any code. "
                    f"{advice}"
                ) from refusal.__cause__
            entries[key] = (simplify := Simplifier())(value)
            unknown |= {key: list(simplify.unknown)} if simplify.unknown else {}
    return entries, unknown


def require_none_lost(checkpoint: Mapping[str, Any], path: Path, keys: Container[str]) -> None:
    for key, classes in lightning.own_section(checkpoint).get(LOST_OBJECTS, {}).items():
        if key in keys:
            raise CheckpointError(
                f"{path} cannot be resumed: `memopt aggregate` made it, and left out the objects of {listed(classes)} "
                f"under `{key}`. Resume from what it was made of, or take its weights with `ResumeFromShards`."
            )


def _rebuilt(value: Any, trusted: bool) -> Any:
    """All its objects are built at once, so those that refer to each other still do."""
    built: dict[int, Any] = {}
    pending: dict[int, Any] = {}

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Global) and leaf.module in ("builtins", "__builtin__") and _short(leaf) in _FACTORIES:
            built[id(leaf)] = _FACTORIES[_short(leaf)]
        elif isinstance(leaf, StandIn | Global) and not classes_in(leaf):  # NumPy's data
            built[id(leaf)] = Simplifier()(leaf)
        elif isinstance(leaf, StandIn | Global):
            pending[id(leaf)] = leaf
        return leaf

    replaced(value, note)
    if pending:
        built |= zip(pending, _unpickled(list(pending.values()), trusted), strict=True)
    return replaced(value, lambda leaf: built.get(id(leaf), leaf))


def _short(leaf: Global) -> str:
    return leaf.name.rpartition(".")[2]


def _unpickled(objects: list[Any], trusted: bool) -> list[Any]:
    with arrays.allowed():
        if not trusted and (refused := _not_allowed(objects)):  # before any tensor within them is read
            raise _Refused(*([name for name in classes_in(objects) if name in refused] or refused))
        with tempfile.TemporaryFile() as file:
            torch_writer.save_as_read(objects, file, lambda _: None)
            file.seek(0)
            try:
                return torch.load(file, "cpu", weights_only=not trusted)
            except Exception as error:
                if trusted or isinstance(error, MemOptError):
                    raise
                raise _Refused(*classes_in(objects)) from error


def _not_allowed(objects: list[Any]) -> list[str]:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickling.dumps(objects, lambda _: pickle.NONE))
        archive.writestr("archive/version", "3")
    file.seek(0)
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except pickle.UnpicklingError:  # an opcode that `weights_only` does not have
        return classes_in(objects)
