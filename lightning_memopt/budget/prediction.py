"""The peak memory and the time of a plan."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_memopt.blocks.guard import Entry
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.cost.unsharded import ShardingCost
from lightning_memopt.budget.plan import MODES, Hardware, Plan, Sharding
from lightning_memopt.budget.profile import ARENA, HEAP, Cost, Curve, Profile
from lightning_memopt.budget.state import ModelState
from lightning_memopt.device.footprint import MIB, Footprint


@dataclass(frozen=True)
class _Overheads:
    """What a process holds beyond its live tensors. Fitted to `benchmarks.budget` on a CPU, and guessed for CUDA."""

    first_step: int  # code that is paged in, thread pools, the libraries' workspaces
    capture: int  # the compiler's modules and caches
    graph: int  # each compiled block
    gaps: float  # between the tensors that come and go
    turnover: tuple[float, float]  # of what a block allocates in the arena and on the heap, which is not all reused
    kernels: int = 0  # the machine code that oneDNN generates for each shape, until its cache is full
    arena_gaps: float = 0  # which batches of other sizes open in the runtime's arena, where nothing can be returned
    growth: int = 0  # that a process may still see after its first steps


_OVERHEADS = {
    "cpu": _Overheads(35 * MIB, 40 * MIB, 10 * MIB, 0.08, (0.25, 0.25), 32 * MIB, 0.2, 16 * MIB),
    "cuda": _Overheads(80 * MIB, 0, 0, 0.1, (0, 0)),
}

# ONNX Runtime's memory on a GPU is not PyTorch's. Each session has library handles, and all share one arena.
_RUNTIME_ON_CUDA = _Overheads(80 * MIB, 0, 240 * MIB, 0.1, (0, 0.25))

_KERNEL = 4 * MIB  # for all the shapes that one operator comes to see
_PINNED = 2  # bytes for each, at worst: blocks are rounded up to powers of two
_UNFORESEEN = 0.03
_GAPS_MEASURED = 0.75  # of those that a planned step opens
_GAPS_IN_STATE = 0.05  # that a GPU's allocator leaves around it
_WANDERING = 0.5  # of a block's turnover, for each block up to this many:
_BLOCKS_UNTIL_REUSE = 8


@dataclass(frozen=True)
class Predictor:
    """For one batch's shapes. `baseline` is what the process holds without the model before any step, or 0."""

    profile: Profile
    state: ModelState
    hardware: Hardware
    baseline: int
    compiled: Collection[str] = ()  # the modes of earlier plans
    held: int = 0  # what it has come to hold by now, if it has made a step

    def peak(self, plan: Plan) -> Footprint:
        step = Step(self, plan.sharding, plan.loss_rows)
        during = step.footprint(self.kept(plan), plan.recompute.values())
        if plan.offloaded:
            least = step.footprint(self.kept(plan, pinned=True), plan.recompute.values(), pinned=True)
            during = max(least, replace(during, activations=during.activations - plan.offloaded), key=_total)
        return max(replace(during, other=during.other + plan.heap_room), step.between, key=_total)

    @property
    def useful_heap_room(self) -> int:
        """glibc seldom gives an aligned block to the next tensor of its size, so steps wander over this much."""
        blocks = min(len(self.profile.blocks), _BLOCKS_UNTIL_REUSE)
        share = _WANDERING * (1 if self.hardware.has_arena else 0.25)  # eager code has more sizes, which fill the gaps
        return int(share * blocks * self.profile.turnover[HEAP]) if self.hardware.is_on_host else 0

    def step(self, sharding: Sharding, loss_rows: int | None) -> Cost:
        """Returns what the step takes beside its blocks. Where the state is on files, so are the heads' copies."""
        cost, copies = self.profile.step[loss_rows], self.profile.head_copies
        if not sharding.is_mapped(self.hardware):
            return cost
        return replace(cost, curve=cost.curve - copies, pinned=cost.pinned - copies)

    def kept(self, plan: Plan, *, pinned: bool = False) -> Curve:
        costs = [costs[plan.recompute[name]] for name, costs in self.profile.blocks.items()]
        return sum((cost.pinned if pinned else cost.curve for cost in costs), np.zeros_like(self.profile.gradients))

    def least_activations(self, plan: Plan) -> int:
        return int((self.step(plan.sharding, plan.loss_rows).pinned + self.kept(plan, pinned=True)).sum(0).max())

    def needs(self, plan: Plan) -> tuple[int, dict[str, Entry]]:
        """Returns how far memory must rise from the step's start, and what to expect at each block."""
        profile, gradients = self.profile, Step(self, plan.sharding, plan.loss_rows).gradients
        if plan.offloaded:
            return self.least_activations(plan), {}
        own = self.step(plan.sharding, plan.loss_rows).curve
        frugal = {
            name: "layer" if mode in MODES[:2] and "layer" in profile.blocks.get(name, ()) else mode
            for name, mode in plan.recompute.items()
        }
        curve = (own + self.kept(replace(plan, recompute=frugal)) + gradients).sum(0)
        from_start, from_blocks = int(curve.max() - gradients[:, 0].sum()), {}
        for name, entry in sorted(profile.entries.items(), key=lambda item: item[1]):
            costs = profile.blocks[name]
            curve = curve + (costs[plan.recompute[name]].curve - costs[frugal[name]].curve).sum(0)
            from_blocks[name] = Entry(int(curve[entry]), int(curve[entry:].max() - curve[entry]))
        return from_start, from_blocks

    def seconds(self, plan: Plan) -> float:
        """Of a micro-batch, with its share of the update."""
        rates, seconds = self.hardware.rates, self.cost(plan).seconds()
        seconds += sum(costs[plan.recompute[name]].seconds for name, costs in self.profile.blocks.items())
        seconds += max(self.useful_heap_room - plan.heap_room, 0) / rates.faulted_bytes
        seconds += plan.offloaded / rates.offloaded_bytes
        return seconds + self.profile.step[plan.loss_rows].seconds

    def cost(self, plan: Plan) -> ShardingCost:
        return cost_of(plan.sharding, self.state, self.hardware)

    def host_bytes(self, plan: Plan) -> int:
        """What a GPU's rank keeps in host memory."""
        activations = _PINNED * plan.offloaded if not self.hardware.is_on_host else 0
        return activations + self.cost(plan).host_bytes()


def _total(footprint: Footprint) -> int:
    return footprint.total


@dataclass(frozen=True)
class Step:
    """Memory over a step, for any choice of recompute."""

    predictor: Predictor
    sharding: Sharding
    loss_rows: int | None

    def footprint(self, kept: Curve, modes: Iterable[str], *, pinned: bool = False) -> Footprint:
        """`kept` is the sum of the blocks' curves."""
        resting, gradients = self._resting, self.gradients
        step = self.predictor.step(self.sharding, self.loss_rows)
        activations = (step.pinned if pinned else step.curve) + kept
        peaks = (ARENA, HEAP), (activations + gradients).argmax(1)
        return Footprint(
            resting.weights,
            resting.gradients + int(gradients[peaks].sum()),
            resting.optimizer,
            int(activations[peaks].sum()),
            resting.other + self._process(modes) + self._gaps(activations[peaks].sum(), gradients[peaks].sum()),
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
            + self._process(["off"])
            + self._gaps(added.other, min(self.predictor.state.trainable, resting.gradients + added.gradients)),
        )
        at_the_ends = replace(resting, weights=self._cost.weights_at_the_ends(), other=update.other)
        return max(update, at_the_ends, key=_total)

    @cached_property
    def _cost(self) -> ShardingCost:
        return cost_of(self.sharding, self.predictor.state, self.predictor.hardware)

    @property
    def _overheads(self) -> _Overheads:
        hardware = self.predictor.hardware
        return (
            _RUNTIME_ON_CUDA if (hardware.device, hardware.engine) == ("cuda", "ort") else _OVERHEADS[hardware.device]
        )

    @cached_property
    def _resting(self) -> Footprint:
        """Is what is there throughout."""
        return self._cost.resting()

    @cached_property
    def gradients(self) -> Curve:
        """Is the curve of the full gradients."""
        profile = self.predictor.profile
        arrived, final = profile.gradients, profile.gradients[:, -1:]
        if not self._cost.has_full_gradients:
            return np.zeros_like(arrived)
        if not self.predictor.hardware.is_training:  # those of the last training step
            return arrived * self._cost.keeps_last_gradients if self.predictor.hardware.accumulation == 1 else arrived
        if self.predictor.hardware.accumulation > 1:
            return np.broadcast_to(final, arrived.shape)
        return np.where(profile.is_forward, final if self._cost.keeps_last_gradients else 0, arrived)

    def _gaps(self, temporaries: int, gradients: int) -> int:
        overheads, hardware = self._overheads, self.predictor.hardware
        if (
            hardware.is_enforced and hardware.is_on_host and not hardware.is_captured
        ):  # what is freed is returned, if need be
            return int(min(overheads.gaps, _UNFORESEEN) * temporaries)
        share = overheads.gaps + overheads.arena_gaps * (hardware.is_enforced and hardware.has_arena)
        lasting = 0 if hardware.is_on_host else _GAPS_IN_STATE * (self._resting.optimizer + self._resting.gradients)
        if not hardware.is_on_host and self.predictor.held:  # the gaps around what a measured step held are in `held`
            measured = self.predictor.step(self.sharding, self.loss_rows).pinned.sum(0).max()
            lasting -= _GAPS_MEASURED * share * min(temporaries, measured)
        return int(
            lasting + share * (temporaries + gradients) + np.dot(overheads.turnover, self.predictor.profile.turnover)
        )

    def _process(self, modes: Iterable[str]) -> int:
        """Returns what the process holds besides the model, once it has run steps in these modes."""
        predictor, overheads = self.predictor, self._overheads
        hardware, profile = predictor.hardware, predictor.profile
        kernels = hardware.is_enforced * min(overheads.kernels, _KERNEL * profile.generated_kernels)
        earlier, graph = {*predictor.compiled}, overheads.graph * profile.graphs * hardware.is_captured
        new = graph * len({"layer" if mode in SLICED else mode for mode in modes} - earlier)
        capture = overheads.capture * hardware.is_captured * (not earlier)
        after_a_step = max(
            predictor.held + overheads.growth, bool(predictor.baseline) * (predictor.baseline + overheads.first_step)
        )
        return after_a_step + kernels + capture + new
