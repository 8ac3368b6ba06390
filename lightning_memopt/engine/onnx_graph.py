"""A small builder of ONNX graphs, with arithmetic on its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import fx

# The oldest supported runtime, 1.19, has kernels for these on both providers.
_OPSETS = {"": 18, "com.microsoft": 1}
_IR_VERSION = 9

ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}


class NotLowerable(Exception):
    """A rule does not cover this use of its operator."""


@dataclass(frozen=True)
class Value:
    """The ONNX tensor `name`, seen through `permutation`. A transpose is emitted only for a user that needs one."""

    graph: "OnnxGraph"
    name: str
    dtype: torch.dtype
    shape: tuple[Any, ...] = ()  # known for values that stand for an ATen node
    permutation: tuple[int, ...] | None = None

    def permute(self, order: Sequence[int]) -> "Value":
        combined = tuple(self.permutation[axis] for axis in order) if self.permutation else tuple(order)
        return replace(self, permutation=None if combined == tuple(range(len(combined))) else combined)

    def stored(self) -> "Value":
        return replace(self, permutation=None)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        cast = self.graph.op("Cast", self.stored(), dtype=dtype, to=ONNX_TYPES[dtype])
        return replace(cast, shape=self.shape, permutation=self.permutation)

    def __add__(self, other: Any) -> "Value":
        return self.graph.pointwise("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph.pointwise("Sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.graph.pointwise("Sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self if isinstance(other, int | float) and other == 1 else self.graph.pointwise("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.pointwise("Div", self, other)

    def __neg__(self) -> "Value":
        return self.graph.pointwise("Neg", self)


class OnnxGraph:
    def __init__(self, *, on_cpu: bool = True) -> None:
        self.on_cpu = on_cpu
        # Inputs computed on the host from symbolic sizes: name -> (a number or a list, with fx nodes in it; type).
        self.host_inputs: dict[str, tuple[Any, type]] = {}
        self._nodes: dict[tuple[Any, ...], NodeProto] = {}
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._constants: dict[tuple[Any, ...], TensorProto] = {}
        self._symbols: dict[str, str] = {}

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Any]) -> Value:
        self._inputs.append(self._declare(name, dtype, shape))
        return Value(self, name, dtype)

    def output(self, name: str, value: Value, shape: Sequence[Any]) -> None:
        self._nodes[(name,)] = helper.make_node("Identity", [self._materialize(value)], [name])
        self._outputs.append(self._declare(name, value.dtype, shape))

    def op(self, kind: str, *inputs: Value | None, dtype: torch.dtype | None = None, **attributes: Any) -> Value:
        return self.op_with_outputs(kind, 1, *inputs, dtype=dtype, **attributes)[0]

    def op_with_outputs(
        self, kind: str, count: int, *inputs: Value | None, dtype: torch.dtype | None = None, **attributes: Any
    ) -> list[Value]:
        names = [self._materialize(value) if value else "" for value in inputs]
        key = (kind, *names, repr(attributes))
        if key not in self._nodes:
            outputs = [f"v{len(self._nodes)}_{index}" for index in range(count)]
            self._nodes[key] = helper.make_node(kind, names, outputs, name=f"n{len(self._nodes)}", **attributes)
        dtype = dtype or next(value.dtype for value in inputs if value)
        return [Value(self, name, dtype) for name in self._nodes[key].output]

    def pointwise(self, kind: str, *operands: Any, dtype: torch.dtype | None = None, **attributes: Any) -> Value:
        """An element-wise operator. Operands that are all transposed alike stay as they are stored."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        values = [value if isinstance(value, Value) else self.scalar(value, tensors[-1].dtype) for value in operands]
        permutation = tensors[0].permutation
        if any(tensor.permutation != permutation for tensor in tensors):
            return self.op(kind, *values, dtype=dtype, **attributes)
        result = self.op(kind, *(value.stored() for value in values), dtype=dtype, **attributes)
        return replace(result, permutation=permutation)

    def scalar(self, number: Any, dtype: torch.dtype) -> Value:
        if isinstance(number, fx.Node):
            return self._host_input(number, torch.float64, np.float64, []).to(dtype)
        return self._constant(np.array(number, dtype=helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype])), dtype)

    def integers(self, numbers: Sequence[Any]) -> Value:
        if any(isinstance(number, fx.Node) for number in numbers):
            return self._host_input(list(numbers), torch.int64, np.int64, [len(numbers)])
        return self._constant(np.array(numbers, dtype=np.int64), torch.int64)

    def model(self) -> ModelProto:
        """The graph without what no output needs."""
        needed = {output.name for output in self._outputs}
        nodes = []
        for node in reversed(self._nodes.values()):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        nodes = _without_output_copies(nodes[::-1])
        inputs = [value for value in self._inputs if value.name in needed]
        constants = [value for value in self._constants.values() if value.name in needed]
        graph = helper.make_graph(nodes, "region", inputs, self._outputs, constants)
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _materialize(self, value: Value) -> str:
        if value.permutation is None:
            return value.name
        return self.op("Transpose", value.stored(), perm=value.permutation).name

    def _constant(self, array: np.ndarray, dtype: torch.dtype) -> Value:
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"c{len(self._constants)}")
        return Value(self, self._constants[key].name, dtype)

    def _host_input(self, source: Any, dtype: torch.dtype, numpy_type: type, shape: list[int]) -> Value:
        for name, known in self.host_inputs.items():
            if known == (source, numpy_type):
                return Value(self, name, dtype)
        name = f"h{len(self.host_inputs)}"
        self.host_inputs[name] = (source, numpy_type)
        return self.input(name, dtype, shape)

    def _declare(self, name: str, dtype: torch.dtype, shape: Sequence[Any]) -> ValueInfoProto:
        # Symbols are renamed in order of appearance, so that equal graphs are equal bytes.
        dims = [
            size if isinstance(size, int) else self._symbols.setdefault(size, f"d{len(self._symbols)}")
            for size in shape
        ]
        return helper.make_tensor_value_info(name, ONNX_TYPES[dtype], dims)


def _without_output_copies(nodes: list[NodeProto]) -> list[NodeProto]:
    """Has the node that computes an output write it, where `output` put an Identity, which the runtime would copy."""
    computed = {name for node in nodes for name in node.output}
    renamed: dict[str, str] = {}
    kept = []
    for node in nodes:
        if node.op_type == "Identity" and node.input[0] in computed and node.input[0] not in renamed:
            renamed[node.input[0]] = node.output[0]
        else:
            kept.append(node)
    for node in kept:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return kept
