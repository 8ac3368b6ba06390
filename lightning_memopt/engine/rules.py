"""How each ATen operator is written in ONNX. An operator without a rule stays in PyTorch.

A rule takes the graph, the dtype of the result and the operator's own arguments. Tensors arrive as `Value`s, whose
shapes hold an int for a fixed size and a string for a symbolic one. Symbolic numbers arrive as fx nodes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import dtype as DType

from lightning_memopt.engine.onnx_graph import NotLowerable, OnnxGraph, Value

aten = torch.ops.aten

Rule = Callable[..., Value | list[Value]]
RULES: dict[Any, Rule] = {}

_END = 2**63 - 1


def _rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _promoted(*operators: Any) -> Callable[[Rule], Rule]:
    """Registers a rule of floating-point arithmetic, which gets its tensors in the dtype of its result."""

    def register(rule: Rule) -> Rule:
        def promote(graph: OnnxGraph, dtype: DType, *args: Any, **kwargs: Any) -> Value | list[Value]:
            _require(dtype.is_floating_point)
            return rule(graph, *(arg.to(dtype) if isinstance(arg, Value) else arg for arg in args), **kwargs)

        return _rule(*operators)(promote)

    return register


def _require(condition: bool) -> None:
    if not condition:
        raise NotLowerable


def _fixed(*sizes: Any) -> None:
    _require(all(isinstance(size, int) for size in sizes))


# Matrix products


@_promoted(aten.mm.default)
def _mm(graph: OnnxGraph, a: Value, b: Value, bias: Value | None = None) -> Value:
    if graph.on_cpu and a.permutation:  # a weight's gradient is a tenth faster after a transpose of its own
        a = graph.op("Transpose", a.stored(), perm=a.permutation)
    flags: dict[str, Any] = {"transA": int(a.permutation is not None), "transB": int(b.permutation is not None)}
    return graph.op("Gemm", a.stored(), b.stored(), *([bias] if bias else []), **flags)


@_promoted(aten.addmm.default)
def _addmm(graph: OnnxGraph, bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Any:
    _require(alpha == beta == 1)
    return _mm(graph, a.dtype, a, b, bias)


@_promoted(aten.bmm.default)
def _bmm(graph: OnnxGraph, a: Value, b: Value) -> Value:
    swapped = [operand.permutation == (0, 2, 1) for operand in (a, b)]
    if not any(swapped):
        return graph.op("MatMul", a, b)
    a, b = (operand.stored() if flag else operand for operand, flag in zip((a, b), swapped, strict=True))
    return graph.op("FusedMatMul", a, b, transA=int(swapped[0]), transB=int(swapped[1]), domain="com.microsoft")


@_promoted(aten.convolution.default)
def _convolution(graph: OnnxGraph, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = settings
    _require(not transposed and len(stride) == len(padding) == len(dilation) == len(x.shape) - 2)
    _fixed(*stride, *padding, *dilation, groups)
    inputs = [x, weight, bias] if bias else [x, weight]
    return graph.op("Conv", *inputs, strides=stride, pads=[*padding, *padding], dilations=dilation, group=groups)


# Arithmetic. `erf` has no rule: runtime 1.19 turns NaN into 1, which would hide an overflow.

for _operator, _kind in {
    aten.abs.default: "Abs",
    aten.cos.default: "Cos",
    aten.div.Scalar: "Div",
    aten.div.Tensor: "Div",
    aten.exp.default: "Exp",
    aten.log.default: "Log",
    aten.mul.Scalar: "Mul",
    aten.mul.Tensor: "Mul",
    aten.neg.default: "Neg",
    aten.reciprocal.default: "Reciprocal",
    aten.relu.default: "Relu",
    aten.sin.default: "Sin",
    aten.sqrt.default: "Sqrt",
    aten.tanh.default: "Tanh",
}.items():
    _promoted(_operator)(lambda graph, *operands, kind=_kind: graph.pointwise(kind, *operands))


def _scaled(operand: Any, alpha: Any) -> Any:
    _require(alpha == 1 or isinstance(operand, Value))
    return operand if alpha == 1 else operand * alpha


@_promoted(aten.add.Tensor, aten.add.Scalar)
def _add(graph: OnnxGraph, a: Any, b: Any, alpha: Any = 1) -> Value:
    return graph.pointwise("Add", a, _scaled(b, alpha))


@_promoted(aten.sub.Tensor, aten.sub.Scalar)
def _sub(graph: OnnxGraph, a: Any, b: Any, alpha: Any = 1) -> Value:
    return graph.pointwise("Sub", a, _scaled(b, alpha))


@_promoted(aten.rsub.Scalar)
def _rsub(graph: OnnxGraph, a: Value, b: Any, alpha: Any = 1) -> Value:
    return graph.pointwise("Sub", b, a * alpha)


@_promoted(aten.pow.Tensor_Scalar)
def _pow(graph: OnnxGraph, x: Value, exponent: Any) -> Value:
    if exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return graph.pointwise("Pow", x, exponent)


@_promoted(aten.rsqrt.default)
def _rsqrt(graph: OnnxGraph, x: Value) -> Value:
    return graph.pointwise("Reciprocal", graph.pointwise("Sqrt", x))


@_rule(aten._to_copy.default)
def _to_copy(graph: OnnxGraph, result: DType, x: Value, **_: Any) -> Value:
    _require(result.is_floating_point)
    return x.to(result)


@_rule(aten.clone.default)
def _clone(graph: OnnxGraph, dtype: DType, x: Value, memory_format: Any = None) -> Value:
    return x


# Activations and their gradients


@_promoted(aten.sigmoid.default)
def _sigmoid(graph: OnnxGraph, x: Value) -> Value:
    # The runtime's Sigmoid rounds to 0 below -18, which a logarithm after it would turn into -inf.
    return graph.pointwise("Reciprocal", graph.pointwise("Exp", -x) + 1)


@_promoted(aten.sigmoid_backward.default)
def _sigmoid_backward(graph: OnnxGraph, grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@_promoted(aten.tanh_backward.default)
def _tanh_backward(graph: OnnxGraph, grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@_promoted(aten.silu.default)
def _silu(graph: OnnxGraph, x: Value) -> Value:
    return x * graph.pointwise("Sigmoid", x)


@_promoted(aten.silu_backward.default)
def _silu_backward(graph: OnnxGraph, grad: Value, x: Value) -> Value:
    sigmoid = graph.pointwise("Sigmoid", x)
    return grad * (sigmoid + x * sigmoid * (1 - sigmoid))


@_promoted(aten.gelu.default)
def _gelu(graph: OnnxGraph, x: Value, approximate: str = "none") -> Value:
    return graph.pointwise("FastGelu" if approximate == "tanh" else "Gelu", x, domain="com.microsoft")


@_promoted(aten.native_dropout_backward.default)
def _dropout_backward(graph: OnnxGraph, grad: Value, mask: Value, scale: Any) -> Value:
    return grad * mask * scale


# Reductions and norms


def _reduce(graph: OnnxGraph, kind: str, x: Value, dims: Sequence[int] | None, keepdim: bool) -> Value:
    _require(len(x.shape) > 0)
    return graph.op(kind, x, graph.integers(dims or range(len(x.shape))), keepdims=int(keepdim))


@_promoted(aten.sum.dim_IntList, aten.sum.default)
def _sum(graph: OnnxGraph, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _reduce(graph, "ReduceSum", x, dims, keepdim)


@_promoted(aten.mean.dim, aten.mean.default)
def _mean(graph: OnnxGraph, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _reduce(graph, "ReduceMean", x, dims, keepdim)


@_promoted(aten._softmax.default)
def _softmax(graph: OnnxGraph, x: Value, dim: int, half_to_float: bool) -> Value:
    _require(len(x.shape) > 0)
    return graph.op("Softmax", x, axis=dim)


@_promoted(aten.native_layer_norm.default)
def _layer_norm(graph: OnnxGraph, x: Value, shape: Any, weight: Value, bias: Value | None, eps: float) -> list[Value]:
    _require(weight is not None and x.dtype == torch.float32)  # the runtime's statistics are always float32
    inputs = [x, weight, bias] if bias else [x, weight]
    return graph.op_with_outputs("LayerNormalization", 3, *inputs, axis=-len(shape), epsilon=float(eps))


# Views. They are lowered only between two operators of one region.


@_rule(aten.alias.default, aten.detach.default)
def _alias(graph: OnnxGraph, dtype: DType, x: Value) -> Value:
    return x


@_rule(aten.view.default, aten._unsafe_view.default)
def _view(graph: OnnxGraph, dtype: DType, x: Value, shape: Sequence[Any]) -> Value:
    return graph.op("Reshape", x, graph.integers(shape))


@_rule(aten.permute.default)
def _permute(graph: OnnxGraph, dtype: DType, x: Value, order: Sequence[int]) -> Value:
    return x.permute([axis % len(order) for axis in order])


@_rule(aten.t.default, aten.transpose.int)
def _transpose(graph: OnnxGraph, dtype: DType, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@_rule(aten.unsqueeze.default)
def _unsqueeze(graph: OnnxGraph, dtype: DType, x: Value, dim: int) -> Value:
    return graph.op("Unsqueeze", x, graph.integers([dim]))


@_rule(aten.squeeze.dim)
def _squeeze(graph: OnnxGraph, dtype: DType, x: Value, dim: int) -> Value:
    return graph.op("Squeeze", x, graph.integers([dim])) if x.shape and x.shape[dim] == 1 else x


@_rule(aten.expand.default)
def _expand(graph: OnnxGraph, dtype: DType, x: Value, shape: Sequence[Any]) -> Value:
    if len(shape) == len(x.shape) and 1 not in x.shape:
        return x
    return graph.op("Expand", x, graph.integers([1 if size == -1 else size for size in shape]))


@_rule(aten.slice.Tensor)
def _slice(
    graph: OnnxGraph, dtype: DType, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    axis = x.permutation[dim] if x.permutation else dim
    bounds = [graph.integers([bound]) for bound in (start or 0, _END if end is None else end, axis, step)]
    return replace(graph.op("Slice", x.stored(), *bounds), permutation=x.permutation)


@_rule(aten.split.Tensor, aten.split_with_sizes.default)
def _split(graph: OnnxGraph, dtype: DType, x: Value, sizes: Any, dim: int = 0) -> list[Any]:
    if not isinstance(sizes, Sequence):
        _fixed(sizes, x.shape[dim])
        sizes = [sizes] * math.ceil(x.shape[dim] / sizes)
    _fixed(*sizes)
    return [_slice(graph, dtype, x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


# Copies


@_rule(aten.cat.default)
def _cat(graph: OnnxGraph, dtype: DType, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [part.to(dtype) for part in parts]
    permutation = parts[0].permutation
    if permutation is None or any(part.permutation != permutation for part in parts):
        return graph.op("Concat", *parts, axis=dim)
    joined = graph.op("Concat", *(part.stored() for part in parts), axis=permutation[dim])
    return replace(joined, permutation=permutation)


@_rule(aten.slice_backward.default)
def _slice_backward(
    graph: OnnxGraph, dtype: DType, grad: Value, shape: Sequence[Any], dim: int, start: Any, end: Any, step: Any
) -> Value:
    _fixed(shape[dim], start, end)
    _require(step == 1)
    start, end, _ = slice(start, end).indices(shape[dim])
    axis = grad.permutation[dim] if grad.permutation else dim
    before, after = [0] * len(shape), [0] * len(shape)
    before[axis], after[axis] = start, shape[dim] - end
    return replace(graph.op("Pad", grad.stored(), graph.integers(before + after)), permutation=grad.permutation)
