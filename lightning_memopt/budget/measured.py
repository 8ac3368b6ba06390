"""Builds the profile of a step that cannot be traced, from one real run of it under the most frugal plan."""

from collections.abc import Mapping

import numpy as np

from lightning_memopt.blocks.policy import Usage
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.plan import MODES, Hardware
from lightning_memopt.budget.profile import HEAP, Cost, Curve, Profile

_PASSES = 8  # a replay takes about as long as moving its activations this often


def measured_profile(
    rise: int, offloaded: int, usage: Mapping[str, Usage], gradients: int, hardware: Hardware
) -> Profile:
    """`rise` is the step's peak above what remained after it. The profile has a moment for each block's backward."""
    used = {name: own for name, own in usage.items() if own.total}
    moments = np.arange(len(used) + 1)

    def curve(counts: np.ndarray | float) -> Curve:
        rows = np.zeros((2, len(moments)), np.int64)
        rows[HEAP] = counts
        return rows

    def cost(place: int, own: Usage, mode: str) -> Cost:
        # What `rise` lacks of a larger slice's activations. Their gradients take about as much again.
        more = own.largest * max(own.slices / SLICED.get(mode, 1) - 1, 0)
        working = curve(2 * more * (moments == place))
        if mode in ("off", "selective"):
            return Cost(working + curve(own.total - more * (moments == place)), 0.0, own.total, working)
        seconds = _PASSES * own.total / hardware.rates.memory_bytes
        return Cost(working, seconds * (1 + SLICED.get(mode, 0) / 100), 0, working)

    return Profile(
        step={None: Cost(curve(rise + offloaded), 0.0, 0, curve(rise))},
        gradients=curve(gradients),
        is_forward=np.zeros(len(moments), bool),
        blocks={name: {mode: cost(place, used[name], mode) for mode in MODES} for place, name in enumerate(used)},
        writes_batch=True,
    )
