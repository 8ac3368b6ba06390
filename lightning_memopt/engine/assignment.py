"""Decides which operators go to the runtime, and why the others do not."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightning_memopt._compat.torch import OpOverload, tensors_in
from lightning_memopt.engine.lowering import lower
from lightning_memopt.engine.onnx_graph import ONNX_TYPES, NotLowerable
from lightning_memopt.engine.regions import inputs_of, is_view, with_items
from lightning_memopt.engine.rules import RULES
from lightning_memopt.engine.runtime import Runtime

aten = torch.ops.aten

LINEAR = {aten.mm, aten.addmm, aten.mv, aten.addmv, aten._addmm_activation}
_MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}

# Each is one pass over memory in PyTorch and would be several on the runtime, or does no arithmetic at all.
_PYTORCH_BY_DESIGN = {
    aten._safe_softmax,
    aten._softmax_backward_data,
    aten.gelu_backward,
    aten.masked_fill,
    aten.native_layer_norm_backward,
    aten.select_backward,
    aten.threshold_backward,
    aten.where,
}
_FILLS = ("empty", "zeros", "ones", "full", "new_", "fill", "copy", "lift_fresh")


class Assignment:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_kernels: dict[Any, bool] = {}

    def obstacle(self, node: fx.Node) -> str | None:
        """None if the runtime takes the node, "" if it stays in PyTorch by design, and otherwise what is lacking."""
        target = node.target
        if not is_computation(node) and not is_view(node):
            return ""
        if not isinstance(target, OpOverload):
            return "" if target is operator.getitem or "rng" in operator_name(node) else operator_name(node)
        if _stays_by_design(node, target):
            return ""
        lacking = self._lacking(node, target)
        return lacking and ("" if is_view(node) else lacking)

    def _lacking(self, node: fx.Node, target: OpOverload) -> str | None:
        name = operator_name(node)
        if target not in RULES:
            return name
        tensors = list(_tensors(node))
        device = self._runtime.device
        if any(tensor.device.type != device.type or tensor.layout != torch.strided for tensor in tensors):
            return f"{name} on sparse tensors or another device"
        # In 16 bits PyTorch keeps the intermediates of a formula in float32, and a chain of ONNX operators would not.
        takes_16_bits = device.type == "cuda" and (target.overloadpacket in _MATRIX_PRODUCTS or is_view(node))
        for tensor in tensors:
            if tensor.dtype not in ONNX_TYPES or (tensor.dtype.itemsize == 2 and not takes_16_bits):
                return str(tensor.dtype).removeprefix("torch.")
        nodes = with_items(node)
        try:
            model = lower(nodes, inputs_of(nodes), nodes[1:] or nodes).model
        except NotLowerable:
            return f"{name} with these arguments"
        kernels = (*(step.op_type for step in model.graph.node), *(tensor.dtype for tensor in tensors))
        if kernels not in self._has_kernels:
            self._has_kernels[kernels] = self._runtime.has_kernels(model)
        return None if self._has_kernels[kernels] else f"{name} in {str(tensors[0].dtype).removeprefix('torch.')}"


def is_computation(node: fx.Node) -> bool:
    """Whether the node reads or writes tensor data, as views and size arithmetic do not."""
    return (
        node.op == "call_function"
        and node.target is not operator.getitem
        and not is_view(node)
        and bool(tensors_in(node.meta.get("val")))
    )


def operator_name(node: fx.Node) -> str:
    target = node.target
    return str(target.overloadpacket) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def _tensors(node: fx.Node) -> Iterator[Tensor]:
    for member in (node, *node.all_input_nodes):
        yield from tensors_in(member.meta.get("val"))


def is_lowered(target: OpOverload) -> bool:
    """Whether the runtime takes this operator, given float32 tensors and usual arguments."""
    return target in RULES and not _always_stays(target)


def _always_stays(target: OpOverload) -> bool:
    return (
        torch.Tag.nondeterministic_seeded in target.tags  # the random stream is PyTorch's
        or "attention" in target.name()
        or "c10d" in target.namespace
        or target.overloadpacket in _PYTORCH_BY_DESIGN
        or (target.namespace == "aten" and target.__name__.startswith(_FILLS))
    )


def _stays_by_design(node: fx.Node, target: OpOverload) -> bool:
    tensors = list(_tensors(node))
    return (
        _always_stays(target)
        or not any(tensors_in(source.meta.get("val")) for source in node.all_input_nodes)
        or not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)  # masks and indices
        or any(statically_known_true(tensor.numel() == 0) for tensor in tensors)
    )
