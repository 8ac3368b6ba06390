"""Predicts the memory and the time that a model's state takes, on one device or under DDP. Backends extend it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_memopt.device.footprint import Footprint

if TYPE_CHECKING:
    from lightning_memopt.planner.setting import Setting, Sharding
    from lightning_memopt.planner.state import ModelState


@dataclass(frozen=True)
class ShardingCost:
    """All amounts are bytes on one rank. A backend's cost imports without that backend."""

    sharding: "Sharding"
    state: "ModelState"
    setting: "Setting"

    @property
    def has_full_gradients(self) -> bool:
        """Tells whether they add up during the backward pass, rather than being reduced as they come."""
        return self.sharding.stage < 2

    @property
    def keeps_last_gradients(self) -> bool:
        """Lightning drops the last step's gradients only after the forward."""
        return True

    def resting(self) -> Footprint:
        """Returns what is there throughout a step."""
        state, setting = self.state, self.setting
        buckets = state.trainable if setting.ranks > 1 and setting.ddp_buckets else 0
        return Footprint(state.weights, 0, int(state.update.state * state.trainable), 0, buckets)

    def updating(self) -> Footprint:
        """Returns what the update adds to that."""
        return Footprint(gradients=self.state.trainable, optimizer=self._temporaries(self.state.trainable))

    def weights_at_the_ends(self) -> int:
        """Returns what the weights take while the model is sharded, or is given back."""
        return 0

    def seconds(self) -> float:
        """Returns the time of a micro-batch's communication, with its fraction of the update's."""
        return self._on_network(2 * self.state.trainable / self.setting.accumulation)

    def host_bytes(self) -> int:
        """Returns what a GPU's rank keeps in host memory."""
        return 0

    @property
    def _is_offloaded(self) -> bool:
        """On a CPU, host memory is the device's."""
        return bool(self.sharding.offload) and (self.setting.device != "cpu" or self.setting.disk)

    def _temporaries(self, stepped: int) -> int:
        update = self.state.update
        return int(update.temporaries * (stepped if update.all_at_once else min(self.state.largest_weight, stepped)))

    def _on_network(self, crossing: float) -> float:
        ranks, rates = self.setting.ranks, self.setting.rates
        return crossing * (
            (ranks - 1) / ranks / rates.collective_bytes + bool(self.sharding.stage) / rates.memory_bytes
        )
