"""A model's own gradient checkpointing, by Hugging Face's convention."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from lightning_memopt._scoped import attributes


def has_own_checkpointing(block: nn.Module) -> bool:
    return getattr(block, "gradient_checkpointing", False) is True


def without_own_checkpointing(block: nn.Module) -> AbstractContextManager[None]:
    return attributes(block, gradient_checkpointing=False) if has_own_checkpointing(block) else nullcontext()
