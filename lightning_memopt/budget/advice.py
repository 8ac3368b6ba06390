"""Finds the budgets worth trying, from what one real step was seen to hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.plan import Hardware, Plan, Sharding
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.profile import HEAP, Cost, Curve, Profile
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.budget.state import ModelState
from lightning_memopt.device.base import Device
from lightning_memopt.device.footprint import MIB

_AS_IT_RAN, _RECOMPUTED = "off", "layer"
_WORTH_SAVING = 0.9  # of the peak
_WORTH_SPEEDING = 0.97  # of the step time
_SLACK = 1.05  # above the smallest peak, which spares the choices that cost much time and save little
_ALLOCATOR_GAPS = 1.1
_UNSEEN = 64 * MIB  # what differs between two runs, and on a CPU the strategy's own imports


class Moment(NamedTuple):
    """The highest point of a stretch of the forward or backward pass."""

    activations: int
    gradients: int
    is_forward: bool


class Call(NamedTuple):
    """One call of a block. It holds what it saves from moment `forward` to moment `backward`."""

    block: str
    saved: int
    dropped: int  # what recompute would spare of that
    seconds: float
    forward: int
    backward: int | None = None  # None if that never came


@dataclass(frozen=True)
class MeasuredStep:
    moments: Sequence[Moment]
    calls: Sequence[Call]
    seconds: float
    other: int  # the most that was neither state nor known to be activations

    def completed(self, kinds: Mapping[str, type], gradients: int) -> "MeasuredStep":
        """Extends a step that ran out of memory.

        `kinds` has the class of each block that is still to run. It is taken to save as much as the last one of its
        class did, or else as the largest of any.
        """
        moments, calls = list(self.moments), list(self.calls)
        level = moments[-1].activations
        largest = max(calls, key=lambda call: call.saved, default=Call("", 0, 0, 0.0, 0))
        measured, latest = {call.block for call in calls}, {kinds.get(call.block): call for call in calls}
        for name, kind in kinds.items() if moments[-1].is_forward else ():
            if name not in measured:
                calls.append(latest.get(kind, largest)._replace(block=name, forward=len(moments), backward=None))
                moments.append(Moment(level := level + calls[-1].saved, 0, is_forward=True))
        waiting = [index for index in reversed(range(len(calls))) if calls[index].backward is None]
        arrived = 0 if moments[-1].is_forward else moments[-1].gradients
        for count, index in enumerate(waiting, 1):
            calls[index] = calls[index]._replace(backward=len(moments))
            moments.append(Moment(level, arrived + (gradients - arrived) * count // len(waiting), is_forward=False))
            level = max(level - calls[index].saved, 0)
        seconds = max(self.seconds, 3 * sum(call.seconds for call in calls))  # the backward takes twice the forward
        return replace(self, moments=moments, calls=calls, seconds=seconds)


def measured_search(
    step: MeasuredStep, state: ModelState, hardware: Hardware, sharding: Sharding, baseline: int
) -> tuple[Search, Plan]:
    """Returns a search among the ways to run the step, and the plan that stands for how it ran.

    `baseline` is what the process held besides the state before its first step.
    """
    profile = _profile(step, state.trainable)
    buffers = cost_of(sharding, state, hardware).resting().other  # which the measurements have already
    predictor = Predictor(profile, state, hardware, max(baseline - buffers, 0), held=step.other - buffers)
    search = Search([predictor], Choices(dict.fromkeys(profile.blocks, (_AS_IT_RAN, _RECOMPUTED)), [sharding]))
    return search, Plan(dict.fromkeys(profile.blocks, _AS_IT_RAN), sharding)


def _profile(step: MeasuredStep, gradients: int) -> Profile:
    moments = [*step.moments, Moment(0, gradients, is_forward=False)]
    activations = np.array([moment.activations for moment in moments], np.int64)

    def curve(counts: np.ndarray | int) -> Curve:
        rows = np.zeros((2, len(moments)), np.int64)
        rows[HEAP] = counts
        return rows

    def cost(counts: np.ndarray | int, seconds: float, kept: int) -> Cost:
        return Cost(curve(counts), seconds, kept, curve(counts))

    calls: dict[str, list[Call]] = {}
    for call in step.calls:
        calls.setdefault(call.block, []).append(call)
    blocks = {}
    for name, own in calls.items():
        change, saved = np.zeros_like(activations), sum(call.saved for call in own)
        for call in own:
            if call.backward is not None:
                change[call.forward + 1 : call.backward] -= call.dropped
                # A replay has temporaries of its own. On a CPU those of the backward may have gone unseen too.
                change[call.backward] += call.dropped // 2
        blocks[name] = {
            _AS_IT_RAN: cost(0, 0.0, saved),
            _RECOMPUTED: cost(change, sum(call.seconds for call in own), saved - sum(call.dropped for call in own)),
        }
    return Profile(
        step={None: cost(activations, step.seconds, 0)},
        gradients=curve(np.array([moment.gradients for moment in moments])),
        is_forward=np.array([moment.is_forward for moment in moments]),
        blocks=blocks,
    )


class Offer(NamedTuple):
    """A plan to try, against the one that ran."""

    peak: int
    slowdown: float
    needs_disk: bool = False  # which the run did not have

    def saves_on(self, peak: int) -> bool:
        return self.peak < _WORTH_SAVING * peak


def smaller_plans(
    search: Search, plan: Plan, shardings: Sequence[Sharding], on_disk: Sequence[Sharding]
) -> Iterator[Offer]:
    """Yields the smallest plan that offloads no more state than `plan`, and then any that saves much by doing so.

    `shardings` are those that the options leave open, and `on_disk` those that an `offload_path` would add.
    """
    predictors, seconds = search.predictors, search.seconds(plan)
    with_disk = [replace(each, hardware=replace(each.hardware, disk=True)) for each in predictors]
    in_place = [each for each in shardings if each.offload in (None, plan.sharding.offload)]
    last = None
    for own, among in (predictors, in_place), (predictors, shardings), (with_disk, on_disk):
        if among:
            wider = Search(own, replace(search.choices, shardings=among, most_resident=None))
            smallest = wider.smallest()
            found = wider.fastest(room := int(_SLACK * wider.peak(smallest))) or smallest
            if found.sharding.offload != plan.sharding.offload:  # a block's gradients are whole before they can go
                room += predictors[0].state.largest_block
            offer = Offer(room, wider.seconds(found) / seconds, needs_disk=own is with_disk)
            if last is None or offer.saves_on(last.peak):
                yield (last := offer)


def faster_plan(search: Search, plan: Plan, shardings: Sequence[Sharding], room: float) -> Offer | None:
    wider = Search(search.predictors, replace(search.choices, shardings=shardings, most_resident=None))
    found = wider.fastest(room)
    if found is None or (slowdown := wider.seconds(found) / search.seconds(plan)) >= _WORTH_SPEEDING:
        return None
    return Offer(wider.peak(found), slowdown)


def budget_for(peak: int, device: Device, *, is_whole: bool) -> int:
    """Returns a budget that holds a peak, which is the whole process's or else only its tensors'."""
    return _UNSEEN + (peak if is_whole else int(_ALLOCATOR_GAPS * peak) + device.uncounted())
