"""Saves the metrics that schedulers, early stopping and `ModelCheckpoint` will read after a resume."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.parallel.mesh import Group

Sums = dict[str, dict[str, Any]]

_MOST_ELEMENTS = 1 << 16  # of a Metric's state; a list of all predictions is not saved either


class Metrics:
    def __init__(self, trainer: Trainer, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._own: Sums = {}  # of the epoch's batches before the resume
        self._of_all: Sums = {}

    def states(self) -> dict[str, dict[str, Tensor]]:
        """Returns those of the module's TorchMetrics, which a `state_dict` leaves out."""
        return {
            name: {key: value.detach().clone() for key, value in metric.metric_state.items()}
            for name, metric in self._metrics().items()
            if all(isinstance(each, Tensor) and each.numel() <= _MOST_ELEMENTS for each in metric.metric_state.values())
        }

    def _metrics(self) -> dict[str, Any]:
        return {name: each for name, each in self._trainer.lightning_module.named_modules() if isinstance(each, Metric)}

    def as_saved(self, states: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
        latest = lightning.monitored_metrics(self._trainer)
        tensors = {name: value for name, value in latest.items() if isinstance(value, Tensor) and value.numel() == 1}
        return {
            "latest": {name: (value.item(), value.dtype) for name, value in tensors.items()},
            "sums": _merged([self._own, lightning.epoch_sums(self._trainer)]),
            "states": {name: {key: value.cpu() for key, value in own.items()} for name, own in states.items()},
        }

    def restore(self, saved: Sequence[Mapping[str, Any]], *, is_in_epoch: bool) -> None:
        """`saved` has an entry for each rank."""
        group, device = self._group, self._trainer.strategy.root_device
        own, is_same_size = saved[group.rank % len(saved)], len(saved) == group.size
        lightning.monitored_metrics(self._trainer).update(
            {name: torch.tensor(value, dtype=dtype, device=device) for name, (value, dtype) in own["latest"].items()}
        )
        if is_in_epoch:
            self._of_all = _merged([each["sums"] for each in saved])
            self._own = own["sums"] if is_same_size else _shared(self._of_all, group.size)
        for name, metric in self._metrics().items() if is_same_size else ():
            for key, value in own["states"].get(name, {}).items():
                if isinstance(live := metric.metric_state.get(key), Tensor) and live.shape == value.shape:
                    setattr(metric, key, value.to(live.device, copy=True))

    def before_epoch_end(self) -> None:
        trainer, live = self._trainer, lightning.epoch_sums(self._trainer)
        for key, total in _merged([self._own, live]).items() if self._own else ():
            if key in live:
                lightning.set_epoch_sum(trainer, key, total["value"], total["count"])
                continue
            total = self._of_all[key] if total["is_synced"] else total  # no batch was left to log it
            value = torch.tensor(total["value"] / (total["count"] or 1), device=trainer.strategy.root_device)
            lightning.monitored_metrics(trainer).update(dict.fromkeys(total["names"], value))
        self._own = self._of_all = {}


def _merged(parts: Sequence[Sums]) -> Sums:
    merged: Sums = {}
    for key, entry in (item for part in parts for item in part.items()):
        if earlier := merged.get(key):
            combine: Any = {"max": max, "min": min}.get(entry["reduction"], sum)
            entry = entry | {name: combine((entry[name], earlier[name])) for name in ("value", "count")}
        merged[key] = entry
    return merged


def _shared(sums: Sums, ranks: int) -> Sums:
    """Returns an equal share for each rank."""
    shares = {}
    for key, entry in sums.items():
        count = max(round(entry["count"] / ranks), 1) if entry["count"] else 0
        factor = count / entry["count"] if count else 1 / ranks if entry["reduction"] == "sum" else 1
        shares[key] = entry | {"value": entry["value"] * factor, "count": count}
    return shares
