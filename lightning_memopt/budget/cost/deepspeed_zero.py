"""Predicts the memory and the time of a model's state under DeepSpeed. The constants are fitted on a CPU."""

import sys

from lightning_memopt.budget.cost.unsharded import ShardingCost
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.device.pinning import pinned_size
from lightning_memopt.parallel.zero.deepspeed.config import LARGEST_BUCKET, SUB_GROUP

_IMPORT = 25 << 20  # on a CPU, and twice that to run it
_WEIGHTS_IN_TRANSIT = 320 << 20  # to the disk, after an update

# How often the trained weights cross the network in a micro-batch, and once more in an update.
_TRAFFIC = {1: (0, 3.0), 2: (1.5, 1.6), 3: (4.5, 0)}


class DeepSpeedCost(ShardingCost):
    @property
    def keeps_last_gradients(self) -> bool:
        return False

    @property
    def _masters(self) -> int:
        """Is this rank's shard of the trained weights, in float32."""
        return self.state.trainable * 4 // self.state.element_size // self.hardware.ranks

    def resting(self) -> Footprint:
        state, hardware, (stage, offload, *_) = self.state, self.hardware, self.sharding
        ranks, on_cpu = hardware.ranks, hardware.is_on_host
        bucket = min(state.trainable // 8, LARGEST_BUCKET * state.element_size)
        other = on_cpu * _IMPORT * (2 if "deepspeed" in sys.modules else 3) + 2 * max(bucket, state.largest_weight)
        has_masters = state.element_size < 4 or bool(offload)
        optimizer = 0 if self._is_offloaded else int((state.update.state + has_masters) * self._masters)
        gradients = state.trainable // ranks if stage >= 2 and not self._is_offloaded else 0
        if offload and not self._is_offloaded:
            gradients += self._masters
        if hardware.disk and offload and on_cpu:
            gradients += state.trainable // ranks
            other += 7 * max(4 * SUB_GROUP, state.largest_weight // ranks)  # the buffers that it swaps through
            other += min(state.weights, _WEIGHTS_IN_TRANSIT) + 4 * state.largest_weight if offload == "all" else 0
        weights = state.weights
        if stage == 3:
            gathered = state.largest_block * (1 if on_cpu else 2) + state.largest_weight
            weights = gathered + (0 if offload == "all" and self._is_offloaded else state.weights // ranks)
        return Footprint(weights, gradients, optimizer, 0, other)

    def updating(self) -> Footprint:
        state, hardware, stage = self.state, self.hardware, self.sharding.stage
        stepped = 0 if self._is_offloaded else min(self._masters, 4 * SUB_GROUP) if stage == 3 else self._masters
        return Footprint(
            gradients=state.trainable + self._masters if stage == 1 else 0,  # its shard is copied into a flat tensor
            optimizer=int(state.update.temporaries * stepped),
            # Gloo gathers the new weights into a buffer of its own.
            other=state.trainable if stage < 3 and hardware.is_on_host and hardware.ranks > 1 else 0,
        )

    def weights_at_the_ends(self) -> int:
        """The model is built in full. Unless it is on a disk, it is also gathered at the end, beside its shards."""
        if self.sharding.stage < 3 or not self.hardware.is_on_host:
            return 0
        return self.state.weights + (0 if self._is_offloaded else self.resting().weights + self.state.largest_block)

    def seconds(self) -> float:
        state, hardware, (stage, offload, *_) = self.state, self.hardware, self.sharding
        each_batch, each_update = _TRAFFIC[stage]
        crossing = each_batch * (state.weights if stage == 3 else state.trainable)
        moved = self._masters / hardware.accumulation * (2 + 2 * state.update.state) * bool(offload)
        moved += 3 * state.weights / hardware.ranks * (offload == "all")
        rate = hardware.rates.disk_bytes if hardware.disk else hardware.rates.host_bytes
        crossing += each_update * state.trainable / hardware.accumulation
        return self._on_network(crossing, hardware.ranks) + moved / rate

    def host_bytes(self) -> int:
        state, ranks, (stage, offload, *_) = self.state, self.hardware.ranks, self.sharding
        if not offload or self.hardware.disk:
            return 0
        # Masters, their gradient and the moments are float32. In the weights' own type DeepSpeed adds a buffer to
        # accumulate in, and before stage 3 another for the way back. It pins all but the moments.
        buffers = [state.trainable // ranks] * (1 if stage == 3 else 2) + [state.weights // ranks] * (offload == "all")
        masters = self._masters
        if not self.hardware.is_on_host:
            # Each of stage 3's sub-groups ends just beyond a power of two.
            masters = 2 * masters if stage == 3 and masters > 4 * SUB_GROUP else pinned_size(masters)
            # Each weight's shard is pinned apart before it moves to the buffer, and the allocator keeps those blocks.
            buffers = [*map(pinned_size, buffers), 2 * state.weights // ranks * (offload == "all")]
        return 2 * masters + sum(buffers) + int(state.update.state * self._masters)

    def disk_bytes(self) -> int:
        weights = self.state.weights // self.hardware.ranks * (self.sharding.offload == "all")
        return (int(self._masters * (2 + self.state.update.state)) + weights) * bool(
            self.sharding.offload and self.hardware.disk
        )
