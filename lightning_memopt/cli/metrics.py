"""The metrics that a run ends with, and the one that it returns to a sweeper."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist

from lightning_memopt.cli import record
from lightning_memopt.cli.checking import guess
from lightning_memopt.errors import ConfigurationError, listed

Objective = float | list[float] | None


def latest(trainer: pl.Trainer) -> dict[str, float]:
    """Returns each metric's mean over the ranks that logged it. Every rank must call this, and gets the same."""
    own = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    by_rank: list[Any] = [own] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(by_rank, own)
    names = dict.fromkeys(name for logged in by_rank for name in logged)
    return {name: _mean([logged[name] for logged in by_rank if name in logged]) for name in names}


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def write(metrics: Mapping[str, float], path: Path) -> None:
    record.write(path, json.dumps(metrics, indent=1).encode())


def read(path: Path) -> dict[str, float]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ConfigurationError(f"{path} is damaged ({error}). Remove it.") from error


def objective(metrics: Mapping[str, float], wanted: str | list[str] | None) -> Objective:
    """Returns a number for one name, and a list for a list."""
    if wanted is None:
        return None
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in names:
        if name not in metrics:
            known = f"It logged {listed(metrics)}." if metrics else "Its folder has no metrics."
            raise ConfigurationError(f"optimized_metric: the run has no `{name}`.{guess(name, metrics)} {known}")
    return metrics[wanted] if isinstance(wanted, str) else [metrics[name] for name in names]
