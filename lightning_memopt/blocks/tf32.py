"""Tells whether a block's float32 products on a GPU may round their inputs to TF32."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import OpOverload, allows_tf32, tensors_in
from lightning_memopt.autograd.graph import upstream
from lightning_memopt.device import device_of

_ON_CUDNN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)


def may_round(operator: OpOverload, args: Sequence[Any]) -> bool:
    """Takes one call of an operator. Any but cuDNN's may hold a matrix product."""
    in_products, in_cudnn = allows_tf32()
    is_allowed = in_cudnn if "convolution" in operator.name() or "cudnn" in operator.name() else in_products
    return is_allowed and any(not device_of(each.device).is_host for each in tensors_in(args))


def uses_tf32(block: nn.Module, results: Iterable[Tensor], first_node: int) -> bool:
    """Takes the results of a call, whose autograd nodes are those from number `first_node` on.

    By default only cuDNN may use TF32. The graph shows its functional calls, and the modules those without a gradient.
    """
    in_products, in_cudnn = allows_tf32()
    if in_products or not in_cudnn:
        return in_products
    if any(isinstance(module, _ON_CUDNN) for module in block.modules()):
        return True
    return any(node.name().startswith(("Convolution", "Cudnn")) for node in upstream(results, since=first_node))
