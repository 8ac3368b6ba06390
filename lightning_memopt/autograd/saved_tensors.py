"""Watches what autograd saves. Once hooks are set it drops its check for in-place writes, so ours do that too."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_memopt._compat.torch import (
    active_saved_tensor_hooks,
    base_of,
    is_within_forward_ad,
    is_within_function_transform,
    saved_by_node,
    storage_id,
    tensors_in,
    version_of,
)
from lightning_memopt.autograd.graph import upstream


def can_hook_saved_tensors() -> bool:
    return torch.is_grad_enabled() and not (is_within_function_transform() or is_within_forward_ad())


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


class SavedBytes(torch.autograd.graph.saved_tensors_hooks):
    """Adds up the storages saved within it, each once, except those of `ignored`."""

    def __init__(self, ignored: Iterable[Tensor]) -> None:
        self.total = 0
        self._seen: WeakSet[torch.UntypedStorage] = WeakSet()  # the address of one that is offloaded may come again
        self._seen.update(tensor.untyped_storage() for tensor in ignored if storage_id(tensor))
        # Only the innermost hooks run, and those around us, such as the model's own checkpointing, must not miss any.
        self._pack: Callable[[Tensor], Any]
        self._pack, unpack = active_saved_tensor_hooks() or (pack_checked, unpack_checked)
        self.is_within_checkpoint = is_within_checkpoint()
        super().__init__(torch.compiler.disable(self._count), unpack)  # as in `saving_with`

    def add(self, tensor: Tensor) -> None:
        if storage_id(tensor) and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.total += storage.nbytes()

    def _count(self, tensor: Tensor) -> Any:
        self.add(tensor)
        return self._pack(tensor)


def bytes_kept_for(loss: Tensor) -> int:
    """Returns the size of the activations that the loss's graph holds as they are."""
    packed = tensors_in([saved_by_node(node) for node in upstream([loss])])
    own = {storage_id(each): each for each in packed if not isinstance(base_of(each), torch.nn.Parameter)}
    return sum(tensor.untyped_storage().nbytes() for key, tensor in own.items() if key)


def count_as_saved(tensors: Iterable[Tensor]) -> None:
    """For tensors that are kept for the backward pass without autograd's knowledge."""
    hooks = active_saved_tensor_hooks()
    if hooks and isinstance(watcher := getattr(inspect.unwrap(hooks[0]), "__self__", None), SavedBytes):
        for tensor in tensors:
            watcher.add(tensor)
