"""Readings of memory: the peak, and what the model's state takes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.parallel.zero.interface import Held
from lightning_memopt.trainer.strategy import StrategyMixin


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
        self.is_exact = device_of(self.device).reset_peak()

    def read(self) -> int:
        device = device_of(self.device)
        self.highest = max(self.highest, device.peak() if self.is_exact else device.in_use())
        return self.highest


class StateGauge:
    """The weights, gradients and optimizer state on this rank's device. Memory that is shared counts once.

    What is offloaded to mapped files does not count: only a window of it is resident.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._weights = list(trainer.lightning_module.parameters())
        self._buffers = list(trainer.lightning_module.buffers())
        self._optimizers = trainer.optimizers
        self._device = device_of(trainer.strategy.root_device)
        self._session = trainer.strategy._run.session if isinstance(trainer.strategy, StrategyMixin) else None

    def read(self) -> Footprint:
        shards, reduced, inner_state = self._session.backend.held() if self._session else Held()
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        state = tensors_in([list(getattr(optimizer, "state", {}).values()) for optimizer in self._optimizers])
        seen: set[int] = set()
        return Footprint(
            weights=self._bytes([*self._weights, *self._buffers, *shards], seen),
            gradients=self._bytes([*gradients, *reduced], seen),
            optimizer=self._bytes([*state, *inner_state], seen),
        )

    def page_in(self) -> None:
        HOST.resident_bytes(weight for weight in self._weights if not is_on_file(weight))

    def _bytes(self, tensors: Iterable[Any], seen: set[int]) -> int:
        total = 0
        for tensor in tensors:
            with suppress(RuntimeError, ValueError):  # sparse, lazy and wrapper tensors have no storage to ask
                local: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor
                storage = local.untyped_storage()
                if self._device.holds(local) and storage.data_ptr() not in seen and not is_on_file(local):
                    seen.add(storage.data_ptr())
                    total += storage.nbytes()
        return total
