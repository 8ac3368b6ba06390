"""How much of a graph runs on the engine."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from lightning_memopt._compat.torch import size_hint

aten = torch.ops.aten

# PyTorch has formulas for the CUDA kernels of fused attention only.
_SAME_FLOPS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
    aten.addmm_: aten.addmm,
}


@dataclass(eq=False)
class Coverage:
    """Counts over the forward and backward of one captured graph, at the sizes it was captured with."""

    operators: int = 0
    operators_on_runtime: int = 0
    flops: int = 0
    flops_on_runtime: int = 0
    lacking: dict[str, None] = field(default_factory=dict)  # operators and dtypes that the runtime lacks, in order
    linear_in_pytorch: bool = False
    failure: str | None = None  # why the whole graph runs in PyTorch

    def count(self, flops: int, obstacle: str | None, *, is_linear: bool) -> None:
        self.operators += 1
        self.flops += flops
        if obstacle is None:
            self.operators_on_runtime += 1
            self.flops_on_runtime += flops
        elif obstacle:
            self.lacking[obstacle] = None
            self.linear_in_pytorch |= is_linear


def flops_of(node: fx.Node) -> int:
    if _formula(node.target) is None:
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return flops(node.target, args, kwargs, node.meta["val"])


def flops(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """By PyTorch's formulas, which count matrix products, convolutions and attention."""
    if (formula := _formula(operator)) is None:
        return 0
    args, kwargs, result = fx.node.map_aggregate((args, kwargs, result), _sizes)
    if "_scaled_dot_product" in operator.name():
        args = _with_all_heads(args, query=int("backward" in operator.name()))
    return formula(*args, **{name: value for name, value in kwargs.items() if name != "out"}, out_val=result)


def _with_all_heads(args: Any, query: int) -> list[Any]:
    """Grouped-query attention does the same work as if each query head had keys and values of its own."""
    heads = args[query][1]
    return [
        torch.Size([shape[0], heads, *shape[2:]]) if position in (query + 1, query + 2) else shape
        for position, shape in enumerate(args)
    ]


def _formula(operator: Any) -> Any:
    packet: Any = getattr(operator, "overloadpacket", None)
    return flop_registry.get(_SAME_FLOPS.get(packet, packet))


def _sizes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.Size(size_hint(size) for size in value.shape)
    return size_hint(value) if isinstance(value, torch.SymInt) else value
