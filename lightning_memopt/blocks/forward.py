"""Routes a block's forward through a runner, leaving the module tree, its names and its hooks alone."""

import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import with_graph_break, without_function_mode
from lightning_memopt._scoped import attributes

if TYPE_CHECKING:
    from lightning_memopt.blocks.kv_cache import CacheDeferral

Forward = Callable[..., Any]
Runner = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
# What a user's own `torch.compile` does at a block. It stops there; or resumes within the runner, at the original
# forward; or bypasses the runner, with no graph break.
WhenCompiled = Literal["stop", "resume", "bypass"]


def routed(block: nn.Module, runner: Runner, *, when_compiled: WhenCompiled = "stop") -> AbstractContextManager[None]:
    """Within this context `block(...)` calls `runner(original_forward, args, kwargs)`."""
    return attributes(block, forward=_RoutedForward(block, runner, when_compiled))


class OutsideBlocks(TorchFunctionMode):
    """Is a function mode that no routed forward runs under, so that a block's replay and capture see the same calls."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            with self:
                yield
        finally:
            _watcher.reset(token)


_watcher: ContextVar[OutsideBlocks | None] = ContextVar("watcher", default=None)


def _unwatched(runner: Runner, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with without_function_mode(mode) if (mode := _watcher.get()) else nullcontext():
        return runner(forward, args, kwargs)


def cache_deferral(block: nn.Module) -> "CacheDeferral | None":
    """None unless the model can have a Hugging Face key-value cache."""
    return caches.CacheDeferral(block) if (caches := _caches()) else None


def fresh_stand_in(argument: Any) -> Any:
    """Returns the argument, unless it stands in for a key-value cache: each slice of a batch needs one of its own."""
    return caches.fresh(argument) if (caches := _caches()) else argument


def join_stand_ins(argument: Any, of_slices: Sequence[Any]) -> None:
    if of_slices[0] is not argument and not isinstance(argument, torch.Tensor):
        _caches().join(argument, of_slices)


def _caches() -> Any:
    is_possible = "transformers.cache_utils" in sys.modules
    return importlib.import_module("lightning_memopt.blocks.kv_cache") if is_possible else None


class _RoutedForward:
    def __init__(self, block: nn.Module, runner: Runner, when_compiled: WhenCompiled) -> None:
        self._block = block
        self._runner = torch.compiler.disable(partial(_unwatched, runner))
        self._when_compiled = when_compiled
        self._replaces_instance_forward = "forward" in vars(block)
        self.__wrapped__ = block.forward  # `inspect.signature` follows this
        if when_compiled == "resume":
            self._resume = with_graph_break(runner, self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._when_compiled == "stop" or not torch.compiler.is_dynamo_compiling():
            return self._runner(self.__wrapped__, args, kwargs)
        return self._resume(args, kwargs) if self._when_compiled == "resume" else self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the block gets its own plain forward, and no reference to this package."""
        if self._replaces_instance_forward:
            return operator.itemgetter(0), ([self.__wrapped__],)
        return getattr, (self._block, "forward")
