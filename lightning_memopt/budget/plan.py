"""What a plan takes as given, and what it chooses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.device import device_of

FINER = "finer blocks"  # the blocks within a block are recomputed or sliced too
MODES = ("off", "selective", "layer", *SLICED, FINER)  # each keeps less than the one before
# How the optimizer steps on one device without ZeRO. Each takes less memory than the one before.
WHOLE, IN_PARTS, DROPPING, IN_BACKWARD = UPDATES = (
    "as a whole",
    "in parts",
    "in parts, freeing the gradients before the next step",
    "during the backward pass",
)


@dataclass(frozen=True)
class Rates:
    """Per second, in round figures. Plans are ranked by them, so only their ratios matter."""

    flops: float
    flops_in_16_bits: float
    memory_bytes: float
    operators: float
    collective_bytes: float
    host_bytes: float  # to and from host memory
    disk_bytes: float
    faulted_bytes: float
    offloaded_bytes: float  # of activations, there and back, in what the computation does not hide


_RATES = {
    "cpu": Rates(1.5e11, 1.5e11, 1.2e10, 5e4, 1e9, 1.2e10, 5e8, 5e8, 3e9),
    "cuda": Rates(2e13, 1.5e14, 1e12, 1e5, 2e10, 1.2e10, 2e9, math.inf, 8e9),
}


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    engine: str
    precision: str = "32-true"  # as Lightning names it
    ranks: int = 1  # data-parallel ones
    group_ranks: int = 0  # of those in each, if `zero_group_size` or the nodes make several groups
    tensor_ranks: int = 1
    accumulation: int = 1
    caches_casts: bool = False  # whether autocast keeps its 16-bit copy of each weight until the step ends
    chunked_loss: bool = True
    replaces_checkpointing: bool = False  # the model's own, by the plan's recompute
    is_plain: bool = False  # the step runs under another strategy, which neither fuses Adam nor sets caches aside
    ddp_buckets: bool = True  # DDP keeps a second copy of the gradients, unless they are views of its buckets
    disk: bool = False  # whether offload goes there
    is_training: bool = True  # else the step is one of validation, test or prediction
    may_slice: bool = False
    is_enforced: bool = False  # the prediction is for a budget, so it must err on the high side

    @property
    def is_on_host(self) -> bool:
        return device_of(self.device).is_host

    @property
    def is_alone(self) -> bool:
        return self.ranks * self.tensor_ranks == 1

    @property
    def rates(self) -> Rates:
        return _RATES[self.device]

    @property
    def can_offload(self) -> bool:
        """Whether there is memory below the device's."""
        return self.disk or not self.is_on_host

    @property
    def has_tier(self) -> bool:
        """Whether activations can go there."""
        return self.is_training and self.can_offload

    @property
    def is_captured(self) -> bool:
        return self.engine != "torch"

    @property
    def has_arena(self) -> bool:
        """Whether the blocks' results lie in ONNX Runtime's memory. On a CPU it takes no 16-bit operator."""
        return (self.device, self.engine) == ("cpu", "ort") and "16" not in self.precision

    @property
    def is_mixed(self) -> bool:
        return self.precision.endswith("-mixed")

    @property
    def dtype(self) -> torch.dtype | None:
        """What Lightning casts the weights and the batch to, if anything."""
        return {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}.get(self.precision)

    def seconds(self, flops: float, moved_bytes: float) -> float:
        """Of one operator."""
        rates = self.rates
        speed = rates.flops_in_16_bits if "16" in self.precision else rates.flops
        return max(flops / speed, moved_bytes / rates.memory_bytes) + 1 / rates.operators


class Sharding(NamedTuple):
    stage: int = 0
    offload: str | None = None
    backend: str | None = None
    is_grouped: bool = False  # it shards within groups, and replicates across them
    resident: int = 0  # bytes of the offloaded state that stay on the device all the same
    update: str = WHOLE

    @property
    def earliness(self) -> int:
        """Is 0 if the gradients stay for as long as under Lightning, and higher the sooner they are freed."""
        return max(UPDATES.index(self.update) - UPDATES.index(IN_PARTS), 0)

    @property
    def kind(self) -> tuple[int, str | None, bool]:
        """Is what takes another backend to change."""
        return self.stage, self.offload, self.is_grouped

    @property
    def is_in_lockstep(self) -> bool:
        """Tells whether all ranks must run the usual blocks whole, and in one order."""
        return self.stage == 3 and self.backend == "deepspeed"

    @property
    def is_divisible(self) -> bool:
        """Tells whether a part of the state can be resident."""
        return self.offload is not None and self.backend == "torch"

    def is_mapped(self, hardware: Hardware) -> bool:
        """Tells whether the model computes on mapped files, so that nothing is gathered."""
        return self.is_divisible and hardware.disk and hardware.is_on_host and hardware.is_alone


UNSHARDED = Sharding()


@dataclass(frozen=True)
class Plan:
    recompute: Mapping[str, str]  # by block
    sharding: Sharding = UNSHARDED
    loss_rows: int | None = None  # of logits in a piece of the chunked loss, if fewer than by default
    heap_room: int = 0  # for freed memory on a CPU. What does not fit is returned, and must be faulted in again
    offloaded: int = 0  # bytes of the activations, which wait in the tier below
