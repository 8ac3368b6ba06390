"""Reads from an autograd graph which weights a backward pass will reach."""

from torch import Tensor, nn


def weights_reached_by(loss: Tensor) -> set[nn.Parameter]:
    """Misses those inside a reentrant checkpoint, whose graph is built only during the backward pass."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
