"""Translates a run of ATen nodes to one ONNX model."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from lightning_memopt._compat.torch import size_hint, tensors_in
from lightning_memopt.engine.onnx_graph import OnnxGraph, Value
from lightning_memopt.engine.rules import RULES


@dataclass(frozen=True)
class Port:
    """A tensor at a region's edge. The runtime has no strides: it sees the axes in their `order` in memory."""

    name: str
    dtype: torch.dtype
    order: tuple[int, ...] | None  # None if contiguous

    @property
    def inverse(self) -> list[int]:
        assert self.order is not None
        return sorted(range(len(self.order)), key=self.order.__getitem__)


@dataclass(frozen=True)
class Lowered:
    model: ModelProto
    inputs: dict[int, Port]  # by position among the region's inputs
    host_inputs: dict[str, tuple[Any, type]]
    outputs: list[Port]


def lower(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Lowered:
    """Weights are among `inputs`, like any other tensor: the model holds no data but scalars."""
    graph = OnnxGraph(on_cpu=all(tensor.is_cpu for tensor in tensors_in(nodes[0].meta["val"])))
    values: dict[fx.Node, Any] = {}
    input_ports = {}
    for position, node in enumerate(inputs):
        if isinstance(example := node.meta["val"], Tensor):
            port = input_ports[position] = _port(f"x{position}", example)
            value = graph.input(port.name, port.dtype, _stored_shape(example, port))
            values[node] = _described(value.permute(port.inverse) if port.order else value, example)

    for node in nodes:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: values.get(source, source))
        example = node.meta["val"]
        if node.target is operator.getitem:
            result = operator.getitem(*args)
        else:
            result = RULES[node.target](graph, tensors_in(example)[0].dtype, *args, **kwargs)
        values[node] = _described(result, example) if isinstance(result, Value) else result

    output_ports = []
    for position, node in enumerate(outputs):
        port = _port(f"y{position}", node.meta["val"])
        value = values[node].permute(port.order) if port.order else values[node]
        graph.output(port.name, value, _stored_shape(node.meta["val"], port))
        output_ports.append(port)

    model = graph.model()
    used = {value.name for value in model.graph.input}
    return Lowered(
        model,
        {position: port for position, port in input_ports.items() if port.name in used},
        {name: source for name, source in graph.host_inputs.items() if name in used},
        output_ports,
    )


def _shape(example: Tensor) -> tuple[int | str, ...]:
    return tuple(int(size) if is_concrete_int(size) else str(size) for size in example.shape)


def _described(value: Value, example: Tensor) -> Value:
    return replace(value, shape=_shape(example))


def _stored_shape(example: Tensor, port: Port) -> list[int | str]:
    shape = _shape(example)
    return [shape[axis] for axis in port.order or range(len(shape))]


def _port(name: str, example: Tensor) -> Port:
    """Axes that are broadcast or of size 1 keep their places; the others are sorted by stride."""
    strides = [size_hint(stride) for stride in example.stride()]
    movable = [axis for axis, size in enumerate(_shape(example)) if size != 1 and strides[axis] != 0]
    moved = dict(zip(movable, sorted(movable, key=lambda axis: -strides[axis]), strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(example.ndim))
    return Port(name, example.dtype, None if order == tuple(range(example.ndim)) else order)
