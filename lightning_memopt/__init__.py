"""A Lightning strategy with ONNX Runtime, layer-wise recompute and ZeRO offload."""

import importlib
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_memopt.errors import MemOptError

if TYPE_CHECKING:
    from lightning_memopt._lightning import AggregateCheckpoint, MemOptStrategy, MemoryReport, ResumeFromShards

__all__ = ["AggregateCheckpoint", "MemOptError", "MemOptStrategy", "MemoryReport", "ResumeFromShards"]

# ONNX Runtime's official builds report to Microsoft unless this is set when they load, whoever imports them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._lightning"), name)


def _is_our_command() -> bool:
    installed = Path(sysconfig.get_path("scripts"), "memopt")
    return os.path.realpath(next(iter(sys.argv), "")) == os.path.realpath(installed)


# This registers `strategy="memopt"`. The command goes without: importing Lightning takes longer than most merges.
if not _is_our_command():
    with suppress(ImportError):  # `lightning_memopt.pl` works all the same, and asking for a name raises it again
        __getattr__("MemOptStrategy")
