"""Tells a user who has not chosen what recompute would save."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.autograd.saved_tensors import SavedBytes, can_hook_saved_tensors
from lightning_memopt.blocks.huggingface import has_own_checkpointing, without_own_checkpointing
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.device.footprint import size


class RecomputeAdvice:
    """Measures the blocks during one training step."""

    def __init__(self) -> None:
        self._saved = 0
        self._inputs = 0
        self._largest_block = 0
        self._has_own_checkpointing = False

    def measure(self, block: nn.Module, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        """Is the block's wrapper. One that hides its activations runs once more without its own checkpointing."""
        if not (policy.is_measured and can_hook_saved_tensors()):
            return inner(call, policy)
        forward, args, kwargs, _ = call
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.layout == torch.strided]
        ignored = [*block.parameters(), *block.buffers(), *inputs]
        if has_own_checkpointing(block):
            self._has_own_checkpointing = True
            with ExitStack() as stack:
                stack.enter_context(Snapshot(block, args, kwargs).rewound())
                stack.enter_context(without_own_checkpointing(block))
                stack.enter_context(saved := SavedBytes(ignored))
                forward(*args, **kwargs)
            output = inner(call, policy)
        else:
            with (saved := SavedBytes(ignored)):
                output = inner(call, policy)
            self._has_own_checkpointing |= saved.is_within_checkpoint
        self._saved += saved.total
        self._largest_block = max(self._largest_block, saved.total)
        self._inputs += sum(tensor.nbytes for tensor in inputs if tensor.requires_grad)
        return output

    def message(self, state_bytes: int) -> str | None:
        """`state_bytes` is what weights, gradients and optimizer state take on this rank."""
        saving = self._saved - self._largest_block  # one block's activations exist while it is replayed
        how = f"{size(saving)} of the {size(self._saved + self._inputs)} of activations in the blocks"
        quiet = 'Set recompute="off" to leave things as they are.'
        if self._has_own_checkpointing:
            return (
                'The model has its own gradient checkpointing on. Set MemOptStrategy(recompute="layer") in its place: '
                f"it also saves {how}, and writes buffers and caches only once. {quiet}"
            )
        if saving > 0 and self._saved + self._inputs > state_bytes:
            return (
                f"Activations take more memory than weights, gradients and optimizer state ({size(state_bytes)}). "
                f'MemOptStrategy(recompute="layer") would save {how}, for one more forward pass of each. {quiet}'
            )
        return None
