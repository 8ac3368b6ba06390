"""Routes a module's forward through a function of ours, leaving the module tree, its names and its hooks alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.scoped import pickled_method
from lightning_memopt._compat.torch import with_graph_break, without_function_mode

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Forward = Callable[..., Any]
Route = Callable[[Forward, Args, Kwargs], Any]
# What a user's own `torch.compile` does at a route. It stops there; or resumes within it, at the original forward; or
# bypasses it, with no graph break.
WhenCompiled = Literal["stop", "resume", "bypass"]


@contextmanager
def routed(
    module: nn.Module, route: Route, *, when_compiled: WhenCompiled = "stop", method: str = "forward"
) -> Iterator[None]:
    """Within this context `module(...)` calls `route(original_forward, args, kwargs)`. Routes may end in any order."""
    members = vars(module)
    members[method] = own = _RoutedMethod(module, method, route, when_compiled)
    try:
        yield
    finally:
        own.is_open = False
        while isinstance(top := members.get(method), _RoutedMethod) and not top.is_open:
            members.update({method: top.__wrapped__}) if top.shadows_attribute else members.pop(method)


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
_is_unrouted = ContextVar("is_unrouted", default=False)


@contextmanager
def unrouted() -> Iterator[None]:
    """Within this context every module runs its own forward."""
    token = _is_unrouted.set(True)
    try:
        yield
    finally:
        _is_unrouted.reset(token)


@torch.compiler.disable
def _unwatched(route: Route, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    with without_function_mode(mode) if (mode := _watcher.get()) else nullcontext():
        return forward(*args, **kwargs) if _is_unrouted.get() else route(forward, args, kwargs)


class _RoutedMethod:
    def __init__(self, module: nn.Module, name: str, route: Route, when_compiled: WhenCompiled) -> None:
        self.is_open, self.shadows_attribute = True, name in vars(module)
        self._pickled, self._route, self._when_compiled = pickled_method(module, name), route, when_compiled
        self.__wrapped__ = getattr(module, name)  # `inspect.signature` follows this
        if when_compiled == "resume":
            self._resume = with_graph_break(route, self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_dynamo_compiling()
        if (is_compiling and self._when_compiled == "bypass") or not self.is_open:
            return self.__wrapped__(*args, **kwargs)
        if is_compiling and self._when_compiled == "resume":
            return self._resume(args, kwargs)
        return _unwatched(self._route, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the module gets its own plain method, and no reference to this package."""
        return self._pickled
