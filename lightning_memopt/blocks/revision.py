"""Revises the blocks of a `recompute` that was set by hand, from what the first steps really saved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from lightning_memopt.blocks.parts import split
from lightning_memopt.device.footprint import MIB, size

WORTH_A_REPLAY = MIB // 8  # in one call of a module that was found beside the repeated blocks

_WORTH_REVISING = 4 * MIB
_WORTH_ADDING = 0.1  # of the activations, for the modules beside the repeated blocks together
_DOMINANT = 0.6  # of what all blocks drop
_LITTLE = 0.2  # of the activations
_MOST_SPLITS = 3


@dataclass
class Usage:
    """Holds the bytes that recompute dropped of one block's activations, in one step."""

    total: int = 0
    largest: int = 0  # of one call, which its replay brings back at once
    slices: int = 1  # that a call was cut into

    def add(self, count: int) -> None:
        self.total, self.largest = self.total + count, max(self.largest, count)


@dataclass(frozen=True)
class _Trial:
    blocks: Mapping[str, nn.Module]
    largest: str
    usage: Usage  # of all blocks
    kept: int

    @property
    def saving(self) -> int:
        return self.usage.total - self.usage.largest


class Revision:
    """A block that holds most of the activations is split for as long as that saves more."""

    def __init__(self, repeated: Collection[str], *, is_layer: bool, may_split: bool) -> None:
        self._repeated, self._is_layer = repeated, is_layer
        self.is_done = False
        self.message: str | None = None
        self._splits = _MOST_SPLITS * (may_split and is_layer)
        self._best: _Trial | None = None

    def after_step(
        self, blocks: Mapping[str, nn.Module], usage: Mapping[str, Usage], kept: int
    ) -> Mapping[str, nn.Module]:
        """Returns the blocks for the next step. `kept` is what autograd holds all the same."""
        if self._best is None:
            beside = sum(own.total for name, own in usage.items() if name not in self._repeated)
            if beside < _WORTH_ADDING * (sum(own.total for own in usage.values()) + kept):
                blocks, kept = {name: blocks[name] for name in self._repeated}, kept + beside
                usage = {name: usage[name] for name in self._repeated}
        largest = max(usage, key=lambda name: usage[name].largest, default="")
        together = Usage(sum(each.total for each in usage.values()), usage.get(largest, Usage()).largest)
        trial, best = _Trial(blocks, largest, together, kept), self._best
        # A block with a single part saves no more when it is split, but that part may have several.
        if best is None or trial.saving > best.saving:
            self._best = best = trial
        is_dominant = together.largest >= max(_DOMINANT * together.total, _WORTH_REVISING)
        if is_dominant and self._splits and (finer := split(blocks, [largest])).keys() != blocks.keys():
            self._splits -= 1
            return finer
        self.is_done, self.message = True, _why_little(best) if self._is_layer else None
        return best.blocks


def _why_little(trial: _Trial) -> str | None:
    activations = trial.usage.total + trial.kept
    if activations < 4 * _WORTH_REVISING or trial.saving >= _LITTLE * activations:
        return None
    if trial.usage.largest > trial.kept:
        cause = f"block {trial.largest} holds {size(trial.usage.largest)} by itself, all of which its replay needs"
    else:
        cause = f"{size(trial.kept)} of them are the blocks' inputs, or are made outside any module with weights"
    return (
        f'recompute="layer" lowers the peak by only {size(trial.saving)} of {size(activations)} of activations, as '
        f"{cause}. A `memory_budget` can run a block in slices, and with an `offload_path` or a GPU move any of them."
    )
