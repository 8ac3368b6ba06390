"""Walks autograd's graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import autograd_node_number, next_autograd_node


def upstream(results: Iterable[Tensor], *, since: int | None = None) -> set[Any]:
    """Returns the nodes that the results' gradients reach, or those that this thread has made `since` that number."""
    # Each thread counts its own, and a GPU's backward pass, which may make a graph too, has a thread to itself.
    numbers = None if since is None else range(since, next_autograd_node())
    found: set[Any] = set()
    pending: list[Any] = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and (numbers is None or autograd_node_number(node) in numbers):
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return found


def weights_reached_by(loss: Tensor) -> set[nn.Parameter]:
    """Misses those inside a reentrant checkpoint, whose graph is built only during the backward pass."""
    return {node.variable for node in upstream([loss]) if hasattr(node, "variable")}
