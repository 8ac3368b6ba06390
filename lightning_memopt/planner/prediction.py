"""The peak memory and the time of a plan."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_memopt.device.footprint import Footprint
from lightning_memopt.parallel.data.cost import ShardingCost
from lightning_memopt.parallel.data.selection import cost_of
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
    gaps: float  # between the tensors that come and go
    turnover: tuple[float, float]  # of what a block allocates in the arena and on the heap, which is not all reused


_OVERHEADS = {
    "cpu": _Overheads(35 * MIB, 40 * MIB, 10 * MIB, 0.08, (0.25, 0.25)),
    "cuda": _Overheads(80 * MIB, 0, 0, 0.03, (0, 0)),
}

# ONNX Runtime's memory on a GPU is not PyTorch's. Each session has library handles, and all share one arena.
_RUNTIME_ON_CUDA = _Overheads(80 * MIB, 0, 240 * MIB, 0.03, (0, 0.25))

_WANDERING = 0.5  # of a block's turnover, for each block up to this many:
_BLOCKS_UNTIL_REUSE = 8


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
        rates, seconds = self.setting.rates, cost_of(plan.sharding, self.state, self.setting).seconds()
        seconds += sum(costs[plan.recompute[name]].seconds for name, costs in self.profile.blocks.items())
        seconds += max(self.useful_heap_room - plan.heap_room, 0) / rates.faulted_bytes
        return seconds + self.profile.step[plan.loss_rows].seconds

    def host_bytes(self, plan: Plan) -> int:
        """What a GPU's rank keeps in host memory."""
        blocks = self.profile.blocks
        inputs = sum(blocks[name]["layer"].kept for name in blocks if plan.recompute[name] == HOST)
        return inputs + cost_of(plan.sharding, self.state, self.setting).host_bytes()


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
        resting, added = self._resting, self._cost.updating()
        update = Footprint(
            resting.weights + added.weights,
            resting.gradients + added.gradients,
            resting.optimizer + added.optimizer,
            other=resting.other
            + added.other
            + self._graphs(["off"])
            + self._gaps(added.other + self.predictor.state.trainable),
        )
        at_the_ends = replace(resting, weights=self._cost.weights_at_the_ends(), other=update.other)
        return max(update, at_the_ends, key=lambda footprint: footprint.total)

    @cached_property
    def _cost(self) -> ShardingCost:
        return cost_of(self.sharding, self.predictor.state, self.predictor.setting)

    @property
    def _overheads(self) -> _Overheads:
        setting = self.predictor.setting
        return _RUNTIME_ON_CUDA if (setting.device, setting.engine) == ("cuda", "ort") else _OVERHEADS[setting.device]

    @cached_property
    def _resting(self) -> Footprint:
        """Is what is there throughout."""
        overheads, resting = self._overheads, self._cost.resting()
        process = (
            self.predictor.baseline + overheads.first_step + self.predictor.setting.is_captured * overheads.capture
        )
        return replace(resting, other=resting.other + process)

    @cached_property
    def _gradients(self) -> Curve:
        """Is the curve of the full gradients."""
        profile = self.predictor.profile
        arrived, final = profile.gradients, profile.gradients[:, -1:]
        if not self._cost.has_full_gradients:
            return np.zeros_like(arrived)
        if self.predictor.setting.accumulation > 1:
            return np.broadcast_to(final, arrived.shape)
        return np.where(profile.is_forward, final if self._cost.keeps_last_gradients else 0, arrived)

    def _gaps(self, changing_bytes: int) -> int:
        overheads = self._overheads
        return int(overheads.gaps * changing_bytes + np.dot(overheads.turnover, self.predictor.profile.turnover))

    def _graphs(self, modes: Iterable[str]) -> int:
        predictor = self.predictor
        compiled = {"layer" if mode == HOST else mode for mode in (*modes, *predictor.compiled)}
        count = len(compiled) * predictor.profile.graphs * predictor.setting.is_captured
        return count * self._overheads.graph
