"""A Lightning strategy with ONNX Runtime, layer-wise recompute and ZeRO offload."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_memopt.errors import MemOptError

if TYPE_CHECKING:
    from lightning_memopt.callbacks.aggregate_checkpoint import AggregateCheckpoint
    from lightning_memopt.callbacks.memory_report import MemoryReport
    from lightning_memopt.callbacks.resume_from_shards import ResumeFromShards
    from lightning_memopt.strategy.strategy import MemOptStrategy

__all__ = ["AggregateCheckpoint", "MemOptError", "MemOptStrategy", "MemoryReport", "ResumeFromShards"]

_MODULES = {
    "AggregateCheckpoint": "callbacks.aggregate_checkpoint",
    "MemOptStrategy": "strategy.strategy",
    "MemoryReport": "callbacks.memory_report",
    "ResumeFromShards": "callbacks.resume_from_shards",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


# This registers `strategy="memopt"`. The command goes without: importing Lightning takes longer than most merges.
if Path(next(iter(sys.argv), "")).stem != "memopt":
    __getattr__("MemOptStrategy")
