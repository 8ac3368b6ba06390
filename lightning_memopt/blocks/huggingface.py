"""Knows Hugging Face's conventions for gradient checkpointing and key-value caches, without importing transformers."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.policy import BlockWrapper


def has_own_checkpointing(block: nn.Module) -> bool:
    return getattr(block, "gradient_checkpointing", False) is True


def without_own_checkpointing(block: nn.Module) -> AbstractContextManager[None]:
    return attributes(block, gradient_checkpointing=False) if has_own_checkpointing(block) else nullcontext()


def cache_deferral(block: nn.Module) -> BlockWrapper | None:
    """Returns None unless the model can have a key-value cache."""
    return caches.CacheDeferral(block) if (caches := _caches()) else None


def fresh_stand_in(argument: Any) -> Any:
    """Returns the argument, unless it stands in for a key-value cache: each slice of a batch needs one of its own."""
    return caches.fresh(argument) if (caches := _caches()) else argument


def join_stand_ins(argument: Any, of_slices: Sequence[Any]) -> None:
    if of_slices[0] is not argument and not isinstance(argument, Tensor):
        _caches().join(argument, of_slices)


def _caches() -> Any:
    is_possible = "transformers.cache_utils" in sys.modules
    return importlib.import_module("lightning_memopt.blocks.kv_cache") if is_possible else None
