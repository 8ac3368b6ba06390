"""Predicts the memory and the time of a model's state on the PyTorch backend."""

from lightning_memopt.device.footprint import Footprint
from lightning_memopt.parallel.data.cost import ShardingCost
from lightning_memopt.parallel.data.torch.buckets import BUCKET_BYTES

_IMPORT = 24 << 20  # FSDP2, DTensor and DCP, on a CPU

# How often the trained weights cross the network in a micro-batch, and once more in an update.
_TRAFFIC = {1: (0, 3.0), 2: (1.6, 1.6), 3: (4.5, 0)}


class TorchCost(ShardingCost):
    @property
    def has_full_gradients(self) -> bool:
        return self.sharding.stage < 2 and not self.sharding.offload

    @property
    def _shard(self) -> int:
        """Is this rank's shard of the trained weights. A rank that owns full tensors may have one more than others."""
        state, ranks = self.state, self.setting.ranks
        is_by_rows = not self.has_full_gradients and state.update.is_elementwise
        return (
            state.trainable // ranks
            if is_by_rows
            else max(state.trainable // ranks, min(state.largest_weight, state.trainable))
        )

    def resting(self) -> Footprint:
        state, setting, on_device = self.state, self.setting, not self._is_offloaded
        bucket = max(min(BUCKET_BYTES, state.largest_block), state.largest_weight)
        optimizer = int(state.update.state * self._shard) * on_device
        if self.has_full_gradients:
            return Footprint(state.weights, 0, optimizer, 0, min(BUCKET_BYTES, state.trainable))
        weights = state.weights
        if self.sharding.stage == 3:
            gathered = state.outside_blocks + state.largest_block * (1 if setting.device == "cpu" else 2)
            weights = gathered + on_device * state.weights // setting.ranks
        # The gradients of the weights outside the blocks come first or last, and a bucket is copied to be sent.
        waiting = min(state.outside_blocks, state.trainable)
        gradients = on_device * state.trainable // setting.ranks + waiting
        return Footprint(weights, gradients, optimizer, 0, 2 * bucket + _IMPORT * (setting.device == "cpu"))

    def updating(self) -> Footprint:
        state, on_device = self.state, not self._is_offloaded
        if self.has_full_gradients:
            return Footprint(gradients=state.trainable, optimizer=self._temporaries(self._shard))
        moved = 0 if state.update.is_elementwise else self._shard * on_device  # to their owners
        return Footprint(moved * (self.sharding.stage == 3), moved, self._temporaries(self._shard) * on_device)

    def weights_at_the_ends(self) -> int:
        """The model is built in full, when there is no other state. At the end, what does not fit goes to files."""
        resting = self.resting()
        is_on_host = self.sharding.stage == 3 and self.setting.device == "cpu"
        return (
            self.state.weights + self.state.largest_block - resting.gradients - resting.optimizer if is_on_host else 0
        )

    def seconds(self) -> float:
        state, setting, (stage, offload, _) = self.state, self.setting, self.sharding
        each_batch, each_update = _TRAFFIC[1 if self.has_full_gradients else max(stage, 2)]
        crossing = each_batch * (state.weights if stage == 3 else state.trainable)
        moved = state.trainable * (1 + (2 + 2 * state.update.state) / setting.accumulation) + 3 * state.weights * (
            stage == 3
        )
        on_host = moved / setting.ranks / setting.rates.host_bytes if offload else 0
        return self._on_network(crossing + each_update * state.trainable / setting.accumulation) + on_host

    def host_bytes(self) -> int:
        state = self.state
        held = state.weights / self.setting.ranks + self._shard * (1 + state.update.state + (self.sharding.stage < 3))
        return int(held) if self.sharding.offload else 0
