"""The forward that a recompute needs: it gives what is saved for the backward pass, and not the block's results.

That spares the last linear layer of a block.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from lightning_memopt._torch_internals import Boxed

_is_replay = ContextVar("is_replay", default=False)


@contextmanager
def replaying() -> Iterator[None]:
    """For a block that is one graph. The caller must stop once the tensors are saved, as the results are empty."""
    token = _is_replay.set(True)
    try:
        yield
    finally:
        _is_replay.reset(token)


def either(forward: Boxed, replay: Boxed) -> Boxed:
    return lambda arguments: (replay if _is_replay.get() else forward)(arguments)


def without_results(graph: fx.Graph, count: int) -> fx.Graph:
    """A copy of a forward graph in which the first `count` outputs are empty."""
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
