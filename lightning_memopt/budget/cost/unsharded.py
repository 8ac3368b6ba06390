"""Predicts the memory and the time that a model's state takes, on one device or under DDP. Backends extend it."""

from dataclasses import dataclass

from lightning_memopt.budget.plan import IN_BACKWARD, IN_PARTS, UPDATES, WHOLE, Hardware, Sharding
from lightning_memopt.budget.state import ModelState
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import Footprint


@dataclass(frozen=True)
class ShardingCost:
    """All amounts are bytes on one rank."""

    sharding: Sharding
    state: ModelState
    hardware: Hardware

    @property
    def has_full_gradients(self) -> bool:
        """Tells whether they add up during the backward pass, rather than being reduced as they come."""
        return self.sharding.stage < 2 and self.sharding.update != IN_BACKWARD

    @property
    def keeps_last_gradients(self) -> bool:
        """Lightning drops the last step's gradients only after the forward."""
        return self.sharding.update in (WHOLE, IN_PARTS)

    def resting(self) -> Footprint:
        """Returns what is there throughout a step."""
        state, hardware = self.state, self.hardware
        buckets = state.trainable if hardware.ranks > 1 and hardware.ddp_buckets else 0
        optimizer = int(state.update.state * state.trainable)
        if self.sharding.update == IN_BACKWARD:  # a block waits for the next, and the other weights for the end
            waiting = min(state.outside_blocks + 2 * state.largest_block, state.trainable)
            return Footprint(state.weights, waiting, optimizer + self._temporaries_in_parts(self.hardware.device))
        return Footprint(state.weights, 0, optimizer, 0, buckets)

    def updating(self) -> Footprint:
        """Returns what the update adds to that."""
        trainable, update = self.state.trainable, self.sharding.update
        if update == IN_BACKWARD:
            return Footprint()
        is_whole = update == WHOLE
        temporaries = self._temporaries(trainable) if is_whole else self._temporaries_in_parts(self.hardware.device)
        return Footprint(gradients=trainable, optimizer=temporaries)

    def weights_at_the_ends(self) -> int:
        """Returns what the weights take while the model is sharded, or is given back."""
        return 0

    def seconds(self) -> float:
        """Returns the time of a micro-batch's communication, with its fraction of the update's."""
        in_parts = UPDATES.index(self.sharding.update) / self.hardware.rates.operators  # so that it must earn its place
        return self._on_network(2 * self.state.trainable / self.hardware.accumulation, self.hardware.ranks) + in_parts

    def host_bytes(self) -> int:
        """Returns what a GPU's rank keeps in host memory, beyond what the process holds before the model is sharded."""
        return 0

    def disk_bytes(self) -> int:
        """Returns what a rank keeps of the state in `offload_path`."""
        return 0

    def offloadable(self) -> int:
        """Returns how much `Sharding.resident` can be."""
        return 0

    @property
    def _is_offloaded(self) -> bool:
        """On a CPU, host memory is the device's."""
        return bool(self.sharding.offload) and (not self.hardware.is_on_host or self.hardware.disk)

    def _temporaries(self, stepped: int) -> int:
        update = self.state.update
        return int(update.temporaries * (stepped if update.all_at_once else min(self.state.largest_weight, stepped)))

    def _part(self, device: str) -> int:
        """Returns the most bytes of weights in one call of an optimizer that updates in parts."""
        state = self.state
        return min(
            max(device_of(device).update_chunk_bytes, 0 if state.update.is_elementwise else state.largest_weight),
            state.trainable,
        )

    def _temporaries_in_parts(self, device: str) -> int:
        """A slice's first state is made apart, and then copied."""
        return int((self.state.update.temporaries + self.state.update.state) * self._part(device))

    def _on_network(self, crossing: float, ranks: int) -> float:
        rates = self.hardware.rates
        return crossing * (
            (ranks - 1) / ranks / rates.collective_bytes + bool(self.sharding.stage) / rates.memory_bytes
        )
