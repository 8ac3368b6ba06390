"""Saved-tensor hooks that behave like none: autograd drops its check for in-place writes once hooks are set."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import active_saved_tensor_hooks, version_of


def is_within_checkpoint() -> bool:
    hooks = active_saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def outer_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    """Returns what would save a tensor here. Only the innermost hooks run, so they pass on what is not theirs."""
    hooks = active_saved_tensor_hooks()
    return hooks if hooks and not is_within_checkpoint() else (pack_checked, unpack_checked)


def saving_with(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> AbstractContextManager[None]:
    """Around a graph break Dynamo would otherwise compile `pack`, once for each tensor."""
    return torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(pack), unpack)


def pack_checked(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def unpack_checked(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor
