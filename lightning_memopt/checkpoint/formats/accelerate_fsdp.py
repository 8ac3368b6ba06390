"""Accelerate under FSDP saves a model, and its optimizer, as a DCP folder, as one file, or as a file for each rank."""

import re
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import inside, reading
from lightning_memopt.checkpoint.formats import dcp, named_optimizer, nested, per_rank
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.errors import ConfigurationError, UnknownCheckpointError, listed

_MODEL, _OPTIMIZER = "pytorch_model_fsdp", "optimizer"

MODELS = f"{_MODEL}*"
FILES = (MODELS, f"{_OPTIMIZER}_[0-9]*")


def weights(folder: Path, hints: Hints) -> tuple[LogicalState, int]:
    """Also returns the number of the model, which is that of its optimizer too."""
    numbers = {f"{_MODEL}_{number}": number for number in sorted(_saved(folder, _MODEL))}
    if hints.model_key is not None and hints.model_key not in numbers:
        raise ConfigurationError(f"The model key {hints.model_key!r} is not there. Give one of {listed(numbers)}.")
    if hints.model_key is None and len(numbers) != 1:
        raise UnknownCheckpointError(f"each of {listed(numbers)} could be the model. {nested.HOW_TO_CHOOSE}")
    number = numbers[hints.model_key or next(iter(numbers))]
    state_dict = _load(folder, _saved(folder, _MODEL)[number], "model")
    if any(name.endswith("_flat_param") for name in state_dict):
        raise UnknownCheckpointError(
            "FSDP's LOCAL_STATE_DICT has neither names nor shapes. Save as SHARDED_STATE_DICT."
        )
    return per_rank.resolved(LogicalState.of("FSDP", state_dict, {}), hints), number


def optimizers(folder: Path, number: int, hints: Hints) -> list[OptimizerState]:
    if (name := _saved(folder, _OPTIMIZER).get(number)) is None:
        return []
    with reading(folder / name):
        optimizer = named_optimizer.read(_load(folder, name, _OPTIMIZER))
        return per_rank.resolved(LogicalState("FSDP", {}, [optimizer]), hints).optimizers


def _saved(folder: Path, stem: str) -> dict[int, str]:
    """Returns, by number, the name of a folder, a file, or a series of files."""
    pattern = re.compile(rf"{stem}(?:_(\d+))?(?:(?:_rankN)?\.bin)?")
    names = (*(path.name for path in folder.iterdir()), *per_rank.series_in(folder))
    return {int(match[1] or 0): match[0] for match in map(pattern.fullmatch, names) if match}


def _load(folder: Path, name: str, key: str) -> Any:
    if name.endswith("_rankN.bin"):
        return per_rank.load(name, files := per_rank.series_in(folder)[name], 1 + max(files))
    with reading(path := inside(folder, name)):
        return dcp.Index(path).tree()[key] if path.is_dir() else per_rank.merged({name: torch_reader.load(path)})
