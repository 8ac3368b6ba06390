"""The peak memory and the time of a plan."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_memopt.device.footprint import Footprint
from lightning_memopt.parallel.data.deepspeed.config import LARGEST_BUCKET, SUB_GROUP
from lightning_memopt.planner.profile import ARENA, HEAP, Curve, Profile
from lightning_memopt.planner.setting import HOST, Plan, Setting, Sharding
from lightning_memopt.planner.state import ModelState

MIB = 1 << 20


@dataclass(frozen=True)
class _Overheads:
    """What a process holds beyond its live tensors. Fitted to `benchmarks.budget` on a CPU, and guessed for CUDA."""

    first_step: int  # code that is paged in, thread pools, the libraries' workspaces
    capture: int  # the compiler's modules and caches
    graph: int  # each compiled block
    deepspeed: int  # to import it, and twice that to run it
    gaps: float  # between the tensors that come and go
    turnover: tuple[float, float]  # of what a block allocates in the arena and on the heap, which is not all reused


_OVERHEADS = {
    "cpu": _Overheads(35 * MIB, 40 * MIB, 10 * MIB, 25 * MIB, 0.08, (0.25, 0.25)),
    "cuda": _Overheads(80 * MIB, 0, 0, 0, 0.03, (0, 0)),
}

# ONNX Runtime's memory on a GPU is not PyTorch's. Each session has library handles, and all share one arena.
_RUNTIME_ON_CUDA = _Overheads(80 * MIB, 0, 240 * MIB, 0, 0.03, (0, 0.25))

_WANDERING = 0.5  # of a block's turnover, for each block up to this many:
_BLOCKS_UNTIL_REUSE = 8
_WEIGHTS_IN_TRANSIT = 320 * MIB  # to the disk, after an update

# How often the trained weights cross the network in a micro-batch, and once more in an update.
_TRAFFIC = {0: (0, 2.0), 1: (0, 3.0), 2: (1.5, 1.6), 3: (4.5, 0)}


@dataclass(frozen=True)
class Predictor:
    """For one batch's shapes. `baseline` is what the process holds without the model."""

    profile: Profile
    state: ModelState
    setting: Setting
    baseline: int
    compiled: Collection[str] = ()  # the modes of earlier plans

    def peak(self, plan: Plan) -> Footprint:
        step = Step(self, plan.sharding, plan.loss_rows)
        during = step.footprint(self.kept(plan), plan.recompute.values())
        return max(replace(during, other=during.other + plan.heap_room), step.between, key=lambda peak: peak.total)

    @property
    def useful_heap_room(self) -> int:
        """glibc seldom gives an aligned block to the next tensor of its size, so steps wander over this much."""
        blocks = min(len(self.profile.blocks), _BLOCKS_UNTIL_REUSE)
        share = _WANDERING * (1 if self.setting.has_arena else 0.25)  # eager code has more sizes, which fill the gaps
        return int(share * blocks * self.profile.turnover[HEAP]) if self.setting.device == "cpu" else 0

    @property
    def heap_headroom(self) -> int:
        """What the process can gain between two chances to return freed memory."""
        return max(3 * self.profile.turnover[HEAP] // 2, self.profile.heap_rise)

    def kept(self, plan: Plan) -> Curve:
        curves = [costs[plan.recompute[name]].curve for name, costs in self.profile.blocks.items()]
        return sum(curves, np.zeros_like(self.profile.gradients))

    def seconds(self, plan: Plan) -> float:
        """Of a micro-batch, with its share of the update."""
        setting, state, (stage, offload) = self.setting, self.state, plan.sharding
        rates, ranks = setting.rates, setting.ranks
        each_batch, each_update = _TRAFFIC[stage]
        crossings = each_batch * (state.weights if stage == 3 else state.trainable)
        crossings += each_update * state.trainable / setting.accumulation
        seconds = crossings * ((ranks - 1) / ranks / rates.collective_bytes + bool(stage) / rates.memory_bytes)
        share = state.trainable * 4 / state.element_size / ranks / setting.accumulation
        if offload:
            seconds += share * (2 + 2 * state.update.state) / (rates.disk_bytes if setting.disk else rates.host_bytes)
        if offload == "all":
            seconds += 3 * state.weights / ranks / (rates.disk_bytes if setting.disk else rates.host_bytes)
        seconds += sum(costs[plan.recompute[name]].seconds for name, costs in self.profile.blocks.items())
        seconds += max(self.useful_heap_room - plan.heap_room, 0) / rates.faulted_bytes
        return seconds + self.profile.step[plan.loss_rows].seconds

    def host_bytes(self, plan: Plan) -> int:
        """What a GPU's rank keeps in host memory."""
        state, offload, blocks = self.state, plan.sharding.offload, self.profile.blocks
        inputs = sum(blocks[name]["layer"].kept for name in blocks if plan.recompute[name] == HOST)
        # Masters, their gradient and the moments are float32. In the weights' own type DeepSpeed adds a buffer to
        # accumulate in, and before stage 3 another for the way back.
        share = state.trainable * 4 / state.element_size * (2 + state.update.state)
        share += state.trainable * (1 if plan.sharding.stage == 3 else 2) + (offload == "all") * state.weights
        return inputs + int(share / self.setting.ranks if offload and not self.setting.disk else 0)


@dataclass(frozen=True)
class Step:
    """Memory over a step, for any choice of recompute."""

    predictor: Predictor
    sharding: Sharding
    loss_rows: int | None

    def footprint(self, kept: Curve, modes: Iterable[str]) -> Footprint:
        """`kept` is the sum of the blocks' curves."""
        resting, gradients = self._resting, self._gradients
        activations = self.predictor.profile.step[self.loss_rows].curve + kept
        peaks = (ARENA, HEAP), (activations + gradients).argmax(1)
        return Footprint(
            resting.weights,
            resting.gradients + int(gradients[peaks].sum()),
            resting.optimizer,
            int(activations[peaks].sum()),
            resting.other + self._graphs(modes) + self._gaps((activations + gradients)[peaks].sum()),
        )

    @cached_property
    def between(self) -> Footprint:
        """The peak outside the forward and backward: in the update, or while ZeRO takes or returns the model."""
        state, setting, resting = self.predictor.state, self.predictor.setting, self._resting
        stage, share = self.sharding.stage, self._masters
        stepped = state.trainable if state.update.all_at_once else min(state.largest_weight, state.trainable)
        if stage:
            stepped = 0 if self._is_offloaded else min(share, 4 * SUB_GROUP) if stage == 3 else share
        # Stage 1 copies the rank's share of the whole gradients into one flat tensor.
        gradients = {0: state.trainable, 1: state.trainable + share}.get(stage, 0)
        # Gloo gathers the new weights into a buffer of its own.
        gathered = state.trainable if stage in (1, 2) and setting.device == "cpu" and setting.ranks > 1 else 0
        temporaries = int(state.update.temporaries * stepped)
        update = replace(
            resting,
            gradients=resting.gradients + gradients,
            optimizer=resting.optimizer + temporaries,
            other=resting.other + self._graphs(["off"]) + gathered + self._gaps(gathered + state.trainable),
        )
        if stage < 3 or setting.device != "cpu":
            return update
        # The model is built whole. Unless it is on a disk, it is also gathered at the end, beside its parts.
        parts = 0 if self._is_offloaded else resting.weights + state.largest_block
        whole = replace(resting, weights=state.weights + parts, other=update.other)
        return max(update, whole, key=lambda footprint: footprint.total)

    @property
    def _overheads(self) -> _Overheads:
        setting = self.predictor.setting
        return _RUNTIME_ON_CUDA if (setting.device, setting.engine) == ("cuda", "ort") else _OVERHEADS[setting.device]

    @property
    def _is_offloaded(self) -> bool:
        """On a CPU, host memory is the device's."""
        return bool(self.sharding.offload) and (self.predictor.setting.device != "cpu" or self.predictor.setting.disk)

    @property
    def _masters(self) -> int:
        """This rank's share of the trained weights, in float32."""
        state = self.predictor.state
        return state.trainable * 4 // state.element_size // self.predictor.setting.ranks

    @cached_property
    def _resting(self) -> Footprint:
        """What is there throughout."""
        state, setting, (stage, offload) = self.predictor.state, self.predictor.setting, self.sharding
        overheads, ranks = self._overheads, setting.ranks
        other = self.predictor.baseline + overheads.first_step + setting.is_captured * overheads.capture
        if not stage:
            other += state.trainable if ranks > 1 and setting.ddp_buckets else 0
            return Footprint(state.weights, 0, int(state.update.state * state.trainable), 0, other)
        bucket = min(state.trainable // 8, LARGEST_BUCKET * state.element_size)
        other += overheads.deepspeed * (2 if setting.has_deepspeed else 3) + 2 * max(bucket, state.largest_weight)
        has_masters = state.element_size < 4 or bool(offload)
        optimizer = 0 if self._is_offloaded else int((state.update.state + has_masters) * self._masters)
        gradients = state.trainable // ranks if stage >= 2 and not self._is_offloaded else 0
        if offload and not self._is_offloaded:
            gradients += self._masters
        if setting.disk and offload and setting.device == "cpu":
            gradients += state.trainable // ranks
            other += 7 * max(4 * SUB_GROUP, state.largest_weight // ranks)  # the buffers that it swaps through
            other += min(state.weights, _WEIGHTS_IN_TRANSIT) + 4 * state.largest_weight if offload == "all" else 0
        weights = state.weights
        if stage == 3:
            gathered = state.largest_block * (2 if setting.device == "cuda" else 1) + state.largest_weight
            weights = gathered + (0 if offload == "all" and self._is_offloaded else state.weights // ranks)
        return Footprint(weights, gradients, optimizer, 0, other)

    @cached_property
    def _gradients(self) -> Curve:
        """Whole ones, which stages 2 and 3 reduce as they come."""
        profile, stage = self.predictor.profile, self.sharding.stage
        arrived, final = profile.gradients, profile.gradients[:, -1:]
        if stage >= 2:
            return np.zeros_like(arrived)
        if self.predictor.setting.accumulation > 1:
            return np.broadcast_to(final, arrived.shape)
        # Lightning drops the last step's gradients only after the forward.
        return np.where(profile.is_forward, 0 if stage else final, arrived)

    def _gaps(self, changing_bytes: int) -> int:
        overheads = self._overheads
        return int(overheads.gaps * changing_bytes + np.dot(overheads.turnover, self.predictor.profile.turnover))

    def _graphs(self, modes: Iterable[str]) -> int:
        predictor = self.predictor
        compiled = {"layer" if mode == HOST else mode for mode in (*modes, *predictor.compiled)}
        count = len(compiled) * predictor.profile.graphs * predictor.setting.is_captured
        return count * self._overheads.graph
