"""Readings of memory: the peak, and what the model's state takes."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device.footprint import Footprint, in_use, peak_in_use, resident_bytes
from lightning_memopt.trainer.strategy import StrategyMixin


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class PeakGauge:
    """The true peak, from the kernel's or the allocator's high-water mark. It outlasts a reset by someone else."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.highest = 0
        self.earlier = 0  # before the restart
        self.is_exact = True

    def restart(self) -> None:
        """Resets the mark, or loading the model or an earlier `fit` would hide the peak of this one."""
        self.earlier = self.read()
        self.highest = 0
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            return
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # some sandboxes have no such file
            self.is_exact = False

    def read(self) -> int:
        self.highest = max(self.highest, peak_in_use(self.device) if self.is_exact else in_use(self.device))
        return self.highest


class StateGauge:
    """The weights, gradients and optimizer state on this rank's device. Memory that is shared counts once."""

    def __init__(self, trainer: Trainer) -> None:
        self._weights = list(trainer.lightning_module.parameters())
        self._buffers = list(trainer.lightning_module.buffers())
        self._optimizers = trainer.optimizers
        self._on_cuda = trainer.strategy.root_device.type == "cuda"
        self._session = trainer.strategy._run.session if isinstance(trainer.strategy, StrategyMixin) else None

    def read(self) -> Footprint:
        shards, reduced, inner_state = self._session.backend.held() if self._session else ([], [], [])
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        state = tensors_in([list(getattr(optimizer, "state", {}).values()) for optimizer in self._optimizers])
        seen: set[int] = set()
        return Footprint(
            weights=self._bytes([*self._weights, *self._buffers, *shards], seen),
            gradients=self._bytes(gradients + reduced, seen),
            optimizer=self._bytes(state + inner_state, seen),
        )

    def page_in(self) -> None:
        resident_bytes(self._weights, torch.device("cpu"))

    def _bytes(self, tensors: Iterable[Any], seen: set[int]) -> int:
        total = 0
        for tensor in tensors:
            with suppress(RuntimeError, ValueError):  # sparse, lazy and wrapper tensors have no storage to ask
                local: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor
                storage = local.untyped_storage()
                if (local.is_cuda if self._on_cuda else local.is_cpu) and storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    total += storage.nbytes()
        return total
