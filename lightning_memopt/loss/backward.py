"""Keeps a gradient deferred where the backward pass goes from a small result back to the size of the logits.

There autograd begins with a tensor of zeros, or expands a sum's gradient. No deferred tensor takes part in that, so a
dispatch mode surrounds just the nodes that operations on logits have made.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import TorchDispatchMode, argument_names, tensors_in
from lightning_memopt.autograd.graph import upstream
from lightning_memopt.loss.deferred import Deferred
from lightning_memopt.loss.head import Head
from lightning_memopt.loss.indexing import BLANK, PADDING, blank
from lightning_memopt.loss.rowwise import name_of, on_meta


class Shapes(TorchDispatchMode):
    """Notes the shapes of the deferred operands of one call. While active, it defers new tensors of those shapes."""

    def __init__(self, kind: type[Deferred]) -> None:
        super().__init__()
        self._kind = kind
        self._known: dict[tuple[int, ...], tuple[int, frozenset[Head]]] = {}

    def add(self, tensors: Iterable[Deferred]) -> None:
        for tensor in tensors:
            if (window := tensor.window()) and window.dim is not None:
                self._known[tuple(tensor.shape)] = window.dim, tensor.heads

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(operator)
        if (name in BLANK or name in PADDING or name == "expand") and not torch.is_grad_enabled():
            arguments = dict(zip(argument_names(operator), args, strict=False), **kwargs)
            known = self._known.get(tuple(args[0 if name == "zeros" else 1]))
            is_deferred = any(isinstance(each, Deferred) for each in tensors_in(args))
            if (
                known
                and not (name == "expand" and is_deferred)
                and (layout := on_meta(operator, arguments)) is not None
            ):
                with self._kind.without_torch_function():
                    if name == "expand":
                        return self._kind.holding(args[0], layout.contiguous(), *known)
                    return blank(self._kind, operator, arguments, layout, *known)
        return operator(*args, **kwargs)

    def begin(self, gradients: Any) -> None:
        self.__enter__()

    def end(self, results: Any, gradients: Any) -> None:
        self.__exit__(None, None, None)


def call_node(node: Any, gradient: Tensor) -> Tensor:
    """Calls an autograd node that has one input and one result, without its hooks and without freeing anything."""
    with node.metadata.get(Shapes, nullcontext()):
        return tensors_in(node(gradient))[0]


def defer_gradients(results: Iterable[Tensor], first_node: int, shapes: Shapes) -> None:
    """Has `shapes` surround the autograd nodes from number `first_node` on that lead to `results`."""
    for node in upstream(results, since=first_node):
        if node.next_functions and Shapes not in node.metadata:
            node.metadata[Shapes] = shapes
            node.register_prehook(shapes.begin)
            node.register_hook(shapes.end)
