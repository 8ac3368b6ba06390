"""Predicts the memory and the time of a model's state on the PyTorch backend."""

from dataclasses import replace

from lightning_memopt.budget.cost.unsharded import ShardingCost
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.device.paging import WINDOW_WITH_LATENCY
from lightning_memopt.parallel.zero.torch.buckets import BUCKET_BYTES

_CALLS = 100  # operators that offload adds however little it moves
_GAPS = 3  # that packing leaves in pinned blocks, in multiples of the largest shard
_IMPORT = 24 << 20  # FSDP2, DTensor and DCP, on a CPU

# How often the trained weights cross the network in a micro-batch, and once more in an update.
_TRAFFIC = {1: (0, 3.0), 2: (1.6, 1.6), 3: (4.5, 0)}
_BETWEEN_NODES = 2  # how much longer that takes than within one, at the least


class TorchCost(ShardingCost):
    @property
    def has_full_gradients(self) -> bool:
        return self.sharding.stage < 2 and not self.sharding.offload

    @property
    def _ranks(self) -> int:
        """Counts those that hold one copy between them."""
        return self.hardware.group_ranks * self.sharding.is_grouped or self.hardware.ranks

    @property
    def _shard(self) -> int:
        """Is this rank's shard of the trained weights. A rank that owns full tensors may have one more than others."""
        state, ranks = self.state, self._ranks
        is_by_rows = not self.has_full_gradients and state.update.is_elementwise
        return (
            state.trainable // ranks
            if is_by_rows
            else max(state.trainable // ranks, min(state.largest_weight, state.trainable))
        )

    def resting(self) -> Footprint:
        state, hardware, on_device = self.state, self.hardware, not self._is_offloaded
        bucket = max(min(BUCKET_BYTES, state.largest_block), state.largest_weight)
        optimizer = int(state.update.state * self._shard) * on_device
        if self.has_full_gradients:
            return Footprint(state.weights, 0, optimizer, 0, min(BUCKET_BYTES, state.trainable))
        weights = state.weights
        if self.sharding.stage == 3:
            gathered = state.outside_blocks + state.largest_block * (1 if hardware.is_on_host else 2)
            weights = gathered + on_device * state.weights // self._ranks
        # The gradients of the weights outside the blocks come first or last, and a bucket is copied to be sent.
        waiting = min(state.outside_blocks, state.trainable)
        gradients = on_device * state.trainable // self._ranks + waiting
        return Footprint(weights, gradients, optimizer, 0, 2 * bucket + _IMPORT * hardware.is_on_host)

    def updating(self) -> Footprint:
        state, on_device = self.state, not self._is_offloaded
        if self.has_full_gradients:
            return Footprint(gradients=state.trainable, optimizer=self._temporaries(self._shard))
        moved = 0 if state.update.is_elementwise else self._shard * on_device  # to their owners
        return Footprint(moved * (self.sharding.stage == 3), moved, self._temporaries(self._shard) * on_device)

    def weights_at_the_ends(self) -> int:
        """The model is built in full, when there is no other state. At the end, what does not fit goes to files."""
        resting = self.resting()
        is_on_host = self.sharding.stage == 3 and self.hardware.is_on_host
        return (
            self.state.weights + self.state.largest_block - resting.gradients - resting.optimizer if is_on_host else 0
        )

    def seconds(self) -> float:
        state, hardware, stage = self.state, self.hardware, self.sharding.stage
        each_batch, each_update = _TRAFFIC[1 if self.has_full_gradients else max(stage, 2)]
        crossing = each_batch * (state.weights if stage == 3 else state.trainable)
        within = self._on_network(crossing + each_update * state.trainable / hardware.accumulation, self._ranks)
        if not self.sharding.is_grouped:
            return within * (_BETWEEN_NODES if hardware.group_ranks else 1)
        shards = 2 * state.trainable / self._ranks / hardware.accumulation
        return within + self._on_network(shards, hardware.ranks // self._ranks)


class OffloadCost(TorchCost):
    """Adds the tier below the device, and the share of the state that a budget keeps out of it."""

    @property
    def _streams_weights(self) -> bool:
        return self.sharding.offload == "all" or (self.sharding.stage == 3 and not self.hardware.is_on_host)

    @property
    def _movable(self) -> Footprint:
        """Is what offload can take off this rank's device."""
        state, ranks = self.state, self._ranks
        trainable = state.trainable - state.small_trainable
        weights = (state.weights - state.small) * self._streams_weights
        return Footprint(weights // ranks, trainable // ranks, int(state.update.state * trainable) // ranks)

    @property
    def _resident_share(self) -> float:
        return min(self.sharding.resident / max(self._movable.total, 1), 1)

    def offloadable(self) -> int:
        return self._movable.total * self._is_offloaded

    def resting(self) -> Footprint:
        if not self._is_offloaded:
            return super().resting()
        least, movable, share = self._least(), self._movable, self._resident_share
        window = min(WINDOW_WITH_LATENCY, movable.total) * self.hardware.is_on_host
        return Footprint(
            least.weights + int(share * movable.weights) + window,
            least.gradients + int(share * movable.gradients),
            least.optimizer + int(share * movable.optimizer),
            other=least.other,
        )

    def _least(self) -> Footprint:
        """Returns what rests on the device with all offloaded."""
        state, least = self.state, super().resting()
        is_mapped = self.sharding.is_mapped(self.hardware)
        staying = state.weights // self._ranks * (self.sharding.stage == 3 and not self._streams_weights)
        small = Footprint(state.small, state.small_trainable, int(state.update.state * state.small_trainable))
        if is_mapped:
            return replace(small, weights=staying or small.weights)
        return Footprint(least.weights + staying, least.gradients, small.optimizer, other=least.other)

    def updating(self) -> Footprint:
        device = self.hardware.device
        if not self._is_offloaded:
            return replace(super().updating(), optimizer=self._temporaries_in_parts(device))
        mapped = int((3 + self.state.update.state) * self._part(device)) * (device == "cpu")
        return Footprint(
            optimizer=mapped + self._temporaries_in_parts(device) * (device == "cpu" or self.sharding.resident > 0)
        )

    def weights_at_the_ends(self) -> int:
        return 0 if self.hardware.disk else super().weights_at_the_ends()

    def seconds(self) -> float:
        """Weights are read in both passes and gradients written. The update reads all, and writes all but those."""
        hardware, movable = self.hardware, self._movable
        trained = min(movable.weights, movable.gradients) if self._streams_weights else movable.gradients
        moved = 2 * movable.weights + movable.gradients
        moved += (2 * trained + movable.gradients + 2 * movable.optimizer) // hardware.accumulation
        rate = hardware.rates.disk_bytes if hardware.disk else hardware.rates.host_bytes
        gathering = 0 if self.sharding.is_mapped(hardware) else super().seconds()
        return gathering + moved * (1 - self._resident_share) / rate + _CALLS / hardware.rates.operators

    def host_bytes(self) -> int:
        state, ranks, offloaded = self.state, self._ranks, 1 - self._resident_share
        largest = state.largest_weight // ranks
        shards = int(state.weights // ranks * offloaded) * (not self._streams_weights)
        updating = int((3 + state.update.state) * self._part("cpu")) + self._temporaries_in_parts("cpu")
        if self.hardware.disk:  # FSDP2 copies a bucket's gradients to the host, and then adds them to the file's
            return shards + WINDOW_WITH_LATENCY + max(updating, 2 * max(BUCKET_BYTES, largest))
        held = int(self._movable.total * offloaded) + shards
        if self.hardware.is_on_host:
            return held + updating
        pinned = held - int(self._movable.optimizer * offloaded)
        # An optimizer that needs full tensors gets copies of the weights and the gradients that the rank owns.
        owned = 0 if state.update.is_elementwise else int(2 * self._shard * offloaded)
        return held + min(pinned, _GAPS * largest) + owned + updating

    def disk_bytes(self) -> int:
        return self._movable.total * self.hardware.disk
