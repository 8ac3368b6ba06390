"""What the user asks of data parallelism, and what a backend needs to know of the training loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.device import device_of


@dataclass(frozen=True)
class ZeroSettings:
    """Holds the ZeRO options. `backend` is the user's choice, until `Options.with_backend` fills it in."""

    stage: int
    offload: str | None = None
    offload_path: Path | None = None
    user_config: Mapping[str, Any] | None = None
    backend: str | None = None
    resident: int = 0  # bytes of the offloaded state that a memory budget keeps on the device all the same
    group_size: int | str | None = None  # of the ranks that share one copy of the state. By default all do

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def is_in_lockstep(self) -> bool:
        """DeepSpeed shards weights as they are built, and then needs all ranks to run the same modules in turn."""
        return self.shards_weights and self.backend == "deepspeed"

    def offloads_weights(self, device: torch.device) -> bool:
        """On the PyTorch backend, FSDP2 takes a GPU's sharded weights to the host along with the optimizer."""
        return self.offload == "all" or (
            self.offload is not None and self.shards_weights and not device_of(device).is_host
        )

    def offload_device(self, *, weights: bool) -> str:
        if self.offload is None or (weights and self.offload != "all"):
            return "none"
        return "nvme" if self.offload_path else "cpu"

    def optimizer_device(self, device: torch.device) -> torch.device:
        return torch.device("cpu") if self.offload else device


@dataclass(frozen=True)
class Training:
    """Describes one run of a training loop, without the loop's own classes."""

    is_fitting: bool = True
    precision: str = "32-true"  # as Lightning names it
    clip_norm: float = 0.0
    accumulation: int = 1
    is_manual: bool = False  # whether the module steps its optimizers itself
    callbacks: frozenset[str] = frozenset()  # the names of their classes and base classes
    broadcast_buffers: bool = True
    processes: int = 1  # on this node
