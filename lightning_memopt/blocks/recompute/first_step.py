"""Checks, in a block's first training step, how it gets on with autograd's saved tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import active_saved_tensor_hooks, running_backward, storage_id
from lightning_memopt.autograd.saved_tensors import (
    can_hook_saved_tensors,
    is_within_checkpoint,
    pack_checked,
    saving_with,
    unpack_checked,
)
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner
from lightning_memopt.blocks.recompute.fingerprint import Fingerprint
from lightning_memopt.blocks.recompute.wrapper import Recompute
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.errors import Notices


class FirstStepChecks:
    """Finds a block that allows no saved-tensor hooks, and warns of a buffer that is overwritten once it is saved."""

    def __init__(self, name: str, block: nn.Module, recompute: Recompute, notices: Notices) -> None:
        self._name, self._block, self._recompute, self._notices = name, block, recompute, notices
        self._is_first_step, self._has_trained, self._refuses_hooks = True, False, False

    def begin_step(self) -> None:
        self._is_first_step = not self._has_trained

    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        if not can_hook_saved_tensors():
            return inner(call, policy)
        if not self._refuses_hooks:
            self._has_trained, is_first = True, self._is_first_step and not policy.is_plain
            if call.compiled or not (is_first or policy.is_measured):
                return inner(call, policy)
            start = Snapshot(self._block, call.args, call.kwargs)
            try:
                with _watching_overwrites(self._name, self._block, self._notices.say) if is_first else nullcontext():
                    return inner(call, policy)
            except RuntimeError as error:
                if "saved tensor hooks" not in str(error):
                    raise
            start.restore()
            self._refuses_hooks = True
        if policy.recompute != "off":
            self._recompute.refuse("it uses `torch.func`, which allows no saved-tensor hooks", policy)
        return call.run()


def _watching_overwrites(name: str, block: nn.Module, say: Callable[[str, str], None]) -> AbstractContextManager[None]:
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
