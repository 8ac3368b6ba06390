"""Runs a small graph on one thread: handing the cores back and forth between two thread pools would take longer."""

from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from lightning_memopt._compat.libc import single_threaded
from lightning_memopt._compat.torch import Boxed, size_hint, tensors_in
from lightning_memopt.engine.assignment import is_computation
from lightning_memopt.engine.coverage import flops_of

_SMALL = 200e6  # FLOPs, about 3 ms on one core
_FLOPS_PER_ELEMENT = 16  # in the time that it takes to write one


def alone_when_small(run: Boxed, graph: fx.Graph) -> Boxed:
    """The work of a call is that of the captured one, scaled by the size of the largest input that varies."""
    work = sum(
        flops_of(node) + _FLOPS_PER_ELEMENT * sum(map(_elements, tensors_in(node.meta["val"])))
        for node in graph.nodes
        if is_computation(node)
    )
    examples = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    varying = {
        position: _elements(example)
        for position, example in enumerate(examples)
        if isinstance(example, Tensor) and has_free_symbols(example.numel())
    }
    largest = max(varying, key=varying.__getitem__, default=None)

    def run_on_suitable_threads(arguments: list[Any]) -> Any:
        growth = 1 if largest is None else arguments[largest].numel() / max(1, varying[largest])
        if work * growth >= _SMALL:
            return run(arguments)
        with single_threaded():
            return run(arguments)

    return run_on_suitable_threads


def _elements(tensor: Tensor) -> int:
    return size_hint(tensor.numel())
