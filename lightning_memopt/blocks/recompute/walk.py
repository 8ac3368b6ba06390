"""Recomputes a Sequential whose layers the user's code calls one by one.

No single layer is worth a replay, as its input is most of what it saves. So calls are chained for as long as each
takes just the last one's result, and the chain is recorded and replayed as one.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import forward_hook_tables, version_of
from lightning_memopt.autograd.saved_tensors import can_hook_saved_tensors, is_within_checkpoint
from lightning_memopt.blocks.recompute.wrapper import FirstRun
from lightning_memopt.blocks.routing import Args, Forward, Kwargs, routed
from lightning_memopt.engine.conditions import Conditions

WALKED = "its layers are called one by one"
Start = Callable[[Forward, Args, Kwargs], FirstRun | None]


class Walk:
    def __init__(self, sequential: nn.Sequential, start: Start) -> None:
        self._sequential, self._start = sequential, start
        self._is_running = False
        self._chain: FirstRun | None = None
        self._calls: list[tuple[Forward, Conditions]] = []  # the user's code between them may draw random numbers
        self._result: Any = None
        self._versions: list[int] = []  # of the weights as the chain began
        self._result_version = 0

    @contextmanager
    def installed(self, shared: Collection[nn.Module] = ()) -> Iterator[None]:
        """Surrounds a forward pass. The layers that are `shared` with another block are left alone."""
        layers = list(_layers_of(self._sequential))
        with ExitStack() as stack:
            stack.callback(self._end, is_usable=False)
            for layer in (layer for layer in dict.fromkeys(layers) if layer not in shared):
                route = partial(self._run, layer, layer in (layers[-1], self._sequential[-1]))
                stack.enter_context(routed(layer, route, when_compiled="bypass"))
            yield
            self._end()

    def _run(self, layer: nn.Module, is_last: bool, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self._is_running or not can_hook_saved_tensors() or is_within_checkpoint():
            return forward(*args, **kwargs)
        takes_result = len(args) == 1 and not kwargs and args[0] is self._result is not None
        # A replay would miss what a hook has done to the layer, as that of `spectral_norm` does.
        if not takes_result or version_of(args[0]) != self._result_version or any(forward_hook_tables([layer])):
            self._end()
        if not self._chain and next(layer.parameters(), None) is not None:  # any other may overwrite its input
            self._calls, self._versions = [], self._weight_versions()
            self._chain = self._start(partial(self._replay, self._calls), args, kwargs)
        if not self._chain:
            return forward(*args, **kwargs)
        self._calls.append((forward, Conditions()))
        with attributes(self, _is_running=True):
            result = self._result = self._chain.run(forward, args, kwargs)
        if is_last or not isinstance(result, Tensor):
            self._end()
        else:
            self._result_version = version_of(result)
        return result

    def _end(self, *, is_usable: bool = True) -> None:
        chain, result, self._chain, self._result = self._chain, self._result, None, None
        if not chain:
            return
        try:
            # Since its last call, manual optimization may have updated the weights.
            if is_usable and self._versions == self._weight_versions() and not is_within_checkpoint():
                chain.finish(result)
        finally:
            chain.cancel()

    def _replay(self, calls: list[tuple[Forward, Conditions]], /, *args: Any, **kwargs: Any) -> None:
        with attributes(self, _is_running=True):
            for forward, conditions in calls:
                with conditions.restored():
                    args, kwargs = (forward(*args, **kwargs),), {}

    def _weight_versions(self) -> list[int]:
        return list(map(version_of, self._sequential.parameters()))


def _layers_of(sequential: nn.Sequential) -> Iterator[nn.Module]:
    for layer in filter(lambda layer: layer is not None, sequential):
        yield layer
        yield from _layers_of(layer) if isinstance(layer, nn.Sequential) else ()
