"""Gives Adam PyTorch's fused kernel on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from lightning_memopt.optim.hooks import before_update


def is_fusable(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW)


@contextmanager
def fused_on_cpu(optimizer: Optimizer) -> Iterator[None]:
    """Has Adam use PyTorch's fused kernel, which makes one pass and no temporaries, unless the user has chosen.

    The switch is set only during the update, so a checkpoint holds the groups as the user made them.
    """
    switched: list[dict[str, Any]] = []

    def switch() -> None:
        switched.extend(group for group in optimizer.param_groups if can_fuse(optimizer, group))
        for group in switched:
            group["fused"] = True

    def restore(*_: Any) -> None:
        while switched:
            group = switched.pop()
            group["fused"] = None
            # The kernel does not tell autograd that it wrote to the weights.
            torch.autograd.graph.increment_version([weight for weight in group["params"] if weight.grad is not None])

    if not is_fusable(optimizer):
        yield
        return
    with before_update(optimizer, switch), optimizer.register_step_post_hook(restore):
        try:
            yield
        finally:
            restore()


def can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    has_chosen = (group.get("fused"), group.get("foreach")) != (None, None)
    has_tensor_setting = any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    if has_chosen or has_tensor_setting or group.get("capturable") or group.get("differentiable"):
        return False
    return all(
        all(map(_is_plain, (weight, weight.grad, *optimizer.state.get(weight, {}).values())))
        for weight in group["params"]
        if weight.grad is not None
    )


def _is_plain(tensor: Any) -> bool:
    """The kernel walks memory without a look at the strides."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.dtype == torch.float32
        and tensor.is_contiguous()
    )
