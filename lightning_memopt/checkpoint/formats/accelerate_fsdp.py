"""Accelerate under FSDP saves a model, and its optimizer, as a DCP folder, as one file, or as a file for each rank."""

import re
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import inside, reading
from lightning_memopt.checkpoint.formats import dcp, named_optimizer, per_rank
from lightning_memopt.checkpoint.formats.entries import HOW_TO_CHOOSE
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.errors import CheckpointError, ConfigurationError, UnknownCheckpointError, listed

_MODEL, _OPTIMIZER = "pytorch_model_fsdp", "optimizer"

MODELS = f"{_MODEL}*"
FILES = (MODELS, f"{_OPTIMIZER}_[0-9]*")


def location_of(part: Path) -> Path:
    """Returns the outer folder of a file or an inner folder, unless that would lose the choice of a model."""
    return part if part.name in (models := _saved(part.parent, _MODEL)) and len(models) > 1 else part.parent


class Model:
    """The one that the user has chosen, or the only one."""

    def __init__(self, folder: Path, hints: Hints) -> None:
        self._folder, self._hints, self._all = folder, hints, _saved(folder, _MODEL)
        if hints.model_key not in (None, *self._all):
            raise ConfigurationError(f"The model key {hints.model_key!r} is none of {listed(self._all)}.")
        if hints.model_key is None and len(self._all) > 1:
            raise UnknownCheckpointError(f"each of {listed(self._all)} could be the model. {HOW_TO_CHOOSE}")
        if hints.model_key is None and 0 not in self._all.values():
            raise CheckpointError(f"its first model, {_MODEL}_0, is missing.")
        self._name = hints.model_key or next(iter(self._all))
        self._number = self._all[self._name]

    def weights(self) -> LogicalState:
        state_dict = _load(self._folder, self._name, "model")
        if any(name.endswith("_flat_param") for name in state_dict):
            raise UnknownCheckpointError("FSDP's LOCAL_STATE_DICT has no names or shapes. Save as SHARDED_STATE_DICT.")
        others = listed(name for name in self._all if name != self._name)
        caveats = [f"The model is `{self._name}`, so {others} is left out."] if others else []
        return per_rank.resolved(LogicalState.of("FSDP", state_dict, {}, caveats=caveats), self._hints)

    def optimizers(self) -> list[OptimizerState]:
        """Its optimizer has its number, and was saved in the same way."""
        if (name := self._name.replace(_MODEL, _OPTIMIZER)) not in _saved(self._folder, _OPTIMIZER):
            return []
        with reading(self._folder / name):
            optimizer = named_optimizer.read(_load(self._folder, name, _OPTIMIZER))
            return per_rank.resolved(LogicalState("FSDP", {}, [optimizer]), self._hints).optimizers

    def own(self, schedulers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if (count := len(set(self._all.values()))) == 1:
            return schedulers
        return schedulers[self._number :][:1] if len(schedulers) == count else []


def _saved(folder: Path, stem: str) -> dict[str, int]:
    """Returns the number of each folder, file, or series of files."""
    pattern = re.compile(rf"{stem}(?:_(\d+))?(?:(?:_rankN)?\.bin)?")
    names = sorted((*(path.name for path in folder.iterdir()), *per_rank.series_in(folder)))
    return {match[0]: int(match[1] or 0) for match in map(pattern.fullmatch, names) if match}


def _load(folder: Path, name: str, key: str) -> Any:
    if name.endswith("_rankN.bin"):
        return per_rank.load(name, per_rank.series_in(folder)[name])
    with reading(path := inside(folder, name)):
        return dcp.Index(path).tree()[key] if path.is_dir() else per_rank.merged({name: torch_reader.load(path)})
