"""Reads what a model tells DistributedDataParallel to ignore."""

from collections.abc import Set
from typing import NamedTuple

from torch import Tensor, nn


class Ignored(NamedTuple):
    not_broadcast: Set[Tensor] = frozenset()  # weights and buffers
    not_reduced: Set[Tensor] = frozenset()

    @property
    def tensors(self) -> Set[Tensor]:
        """Are those whose values may differ between the ranks."""
        return self.not_broadcast | self.not_reduced


def ignored_by_ddp(model: nn.Module) -> Ignored:
    """DDP reduces a tied weight unless all its names are listed, and there calls the model's own weight `.name`."""
    if not (names := set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))):
        return Ignored()
    reduced = {
        weight
        for prefix, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if f"{prefix}.{name}" not in names
    }
    named = (*model.named_parameters(), *model.named_buffers())
    return Ignored({tensor for name, tensor in named if name in names}, set(model.parameters()) - reduced)
