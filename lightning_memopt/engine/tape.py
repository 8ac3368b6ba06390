"""What the second run of a captured block can leave out: its results, and drawing its attention masks again."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from lightning_memopt._compat.torch import Boxed


class Tape:
    """Goes with one call of a block."""

    def __init__(self) -> None:
        self._draws: list[tuple[Tensor, Tensor]] = []  # each with the random state after it
        self._replayed: Iterator[tuple[Tensor, Tensor]] | None = None
        self.only_saves = False

    def recording(self) -> AbstractContextManager[None]:
        return self._current()

    def replaying(self, *, only_saves: bool) -> AbstractContextManager[None]:
        """With `only_saves` a graph's results are empty, so the caller must stop once the tensors are saved."""
        self._replayed, self.only_saves = iter(self._draws), only_saves
        return self._current()

    def drawn(self, draw: Callable[[], Tensor]) -> Tensor:
        if self._replayed is None:
            self._draws.append((result := draw(), torch.get_rng_state()))
            return result
        result, state = next(self._replayed)
        torch.set_rng_state(state)
        return result

    @contextmanager
    def _current(self) -> Iterator[None]:
        token = _tape.set(self)
        try:
            yield
        finally:
            _tape.reset(token)


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def drawn_once(draw: Callable[[], Tensor]) -> Tensor:
    """`draw()`, which uses the CPU's generator; in a replay, what it gave in the first run."""
    return tape.drawn(draw) if (tape := _tape.get()) else draw()


def either(forward: Boxed, saving_only: Boxed) -> Boxed:
    return lambda arguments: (saving_only if (tape := _tape.get()) and tape.only_saves else forward)(arguments)


def without_results(graph: fx.Graph, count: int) -> fx.Graph:
    """A copy of a forward graph in which the first `count` outputs are empty. That spares a block's last product."""
    graph = copy.deepcopy(graph)
    output = graph.output_node()

    def emptied(node: Any) -> Any:
        if not isinstance(node, fx.Node) or not isinstance(example := node.meta.get("val"), Tensor):
            return node
        return graph.call_function(torch.empty, (0,), {"dtype": example.dtype, "device": example.device})

    results: Any = output.args[0]
    with graph.inserting_before(output):
        output.args = ((*map(emptied, results[:count]), *results[count:]),)
    # A collective or someone's own operator may do more than its schema says.
    graph.eliminate_dead_code(lambda node: node.is_impure() or getattr(node.target, "namespace", "aten") != "aten")
    return graph
