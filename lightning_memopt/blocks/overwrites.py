"""Tells the user of a buffer that is overwritten, behind autograd's back, after autograd has saved it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import active_saved_tensor_hooks, running_backward, storage_id
from lightning_memopt._saved_tensors import is_within_checkpoint, pack_checked, saving_with, unpack_checked
from lightning_memopt.blocks.fingerprint import Fingerprint


def watching_overwrites(name: str, block: nn.Module, say: Callable[[str, str], None]) -> AbstractContextManager[None]:
    """Compares each tensor of the block's that is saved within this context with what the backward pass finds."""
    held = [
        (f"{prefix}.{key}".lstrip("."), value)
        for prefix, module in block.named_modules()
        for key, value in (*module.named_buffers(recurse=False), *vars(module).items())
        if type(value) is Tensor and not value.requires_grad
    ]
    labels = {storage_id(tensor): label for label, tensor in held if storage_id(tensor)}
    if not labels or is_within_checkpoint():
        return nullcontext()
    outer_pack, outer_unpack = active_saved_tensor_hooks() or (pack_checked, unpack_checked)

    def pack(tensor: Tensor) -> Any:
        label = labels.get(storage_id(tensor))
        return outer_pack(tensor), label, label and Fingerprint([tensor])

    def unpack(packed: Any) -> Tensor:
        inner, label, expected = packed
        tensor = outer_unpack(inner)
        # Batch norm saves its running statistics, and in training does not read them.
        if label and "BatchNorm" not in (running_backward() or "") and expected.differs_from(Fingerprint([tensor])):
            say(
                "overwritten",
                f"`{label}` of block {name} was overwritten after autograd had saved it, in a way that autograd cannot "
                "see, such as through `.data`. The backward pass reads the new values, so the gradients are wrong, "
                "here as in plain PyTorch. Make a new tensor in each call instead.",
            )
        return tensor

    return saving_with(pack, unpack)
