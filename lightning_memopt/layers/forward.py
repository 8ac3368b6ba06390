"""Routes a block's forward through a runner, leaving the module tree, its names and its hooks alone."""

import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_memopt._scoped import attributes

if TYPE_CHECKING:
    from lightning_memopt.layers.kv_cache import CacheDeferral

Forward = Callable[..., Any]
Runner = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]


def routed(block: nn.Module, runner: Runner, *, unless_compiled: bool = False) -> AbstractContextManager[None]:
    """Within this context `block(...)` calls `runner(original_forward, args, kwargs)`.

    A user's own `torch.compile` stops at the block, or with `unless_compiled` traces its original forward.
    """
    return attributes(block, forward=_RoutedForward(block, runner, unless_compiled))


def cache_deferral(block: nn.Module) -> "CacheDeferral | None":
    """None unless the model can have a Hugging Face key-value cache."""
    if "transformers.cache_utils" not in sys.modules:
        return None
    from lightning_memopt.layers.kv_cache import CacheDeferral

    return CacheDeferral(block)


class _RoutedForward:
    def __init__(self, block: nn.Module, runner: Runner, unless_compiled: bool) -> None:
        self._block = block
        self._runner = torch.compiler.disable(runner)
        self._unless_compiled = unless_compiled
        self._replaces_instance_forward = "forward" in vars(block)
        self.__wrapped__ = block.forward  # `inspect.signature` follows this

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._unless_compiled and torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._runner(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the block gets its own plain forward, and no reference to this package."""
        if self._replaces_instance_forward:
            return operator.itemgetter(0), ([self.__wrapped__],)
        return getattr, (self._block, "forward")
