"""Feeds the choice of blocks for a `recompute` that was set by hand, with what the first steps really saved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from lightning_memopt.blocks.policy import Usage
from lightning_memopt.blocks.selection import finer
from lightning_memopt.device.footprint import MIB, size

_WORTH_SPLITTING = 4 * MIB
_WORTH_ADDING = 0.1  # of the activations, for the modules beside the repeated blocks together
_DOMINANT = 0.6  # of what all blocks drop
_LITTLE = 0.2  # of the activations


@dataclass(frozen=True)
class _Candidate:
    blocks: Mapping[str, nn.Module]
    largest: str
    usage: Usage  # of all blocks
    kept: int

    @property
    def saving(self) -> int:
        return self.usage.total - self.usage.largest


class BlockTuner:
    """A block that holds most of the activations is split for as long as that saves more."""

    def __init__(self, repeated: Collection[str], *, is_layer: bool, may_split: bool) -> None:
        self._repeated, self._is_layer = repeated, is_layer
        self.is_done = False
        self.message: str | None = None
        self._may_split, self._splits = may_split and is_layer, 0
        self._best: _Candidate | None = None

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
        candidate, best = _Candidate(blocks, largest, together, kept), self._best
        # A block with a single part saves no more when it is split, but that part may have several.
        if best is None or candidate.saving > best.saving:
            self._best = best = candidate
        working, least = {name: own.largest for name, own in usage.items()}, _DOMINANT * together.total
        if self._may_split and (parts := finer(blocks, working, max(least, _WORTH_SPLITTING), self._splits)):
            self._splits += 1
            return parts
        self.is_done, self.message = True, _why_little(best) if self._is_layer else None
        return best.blocks


def _why_little(candidate: _Candidate) -> str | None:
    activations = candidate.usage.total + candidate.kept
    if activations < 4 * _WORTH_SPLITTING or candidate.saving >= _LITTLE * activations:
        return None
    if candidate.usage.largest > candidate.kept:
        cause = (
            f"block {candidate.largest} holds {size(candidate.usage.largest)} by itself, all of which its replay needs"
        )
    else:
        cause = f"{size(candidate.kept)} of them are the blocks' inputs, or are made outside any module with weights"
    return (
        f'recompute="layer" lowers the peak by only {size(candidate.saving)} of {size(activations)} of activations, as '
        f"{cause}. A `memory_budget` can run a block in slices, and with an `offload_path` or a GPU move any of them."
    )
