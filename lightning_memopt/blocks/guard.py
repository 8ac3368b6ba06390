"""Makes room, block by block during one forward pass, when memory is too short to keep what the plan keeps."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.device.watch import MemoryWatch

_COPIES = 3  # of what a block keeps beyond the plan: its own, a later one's in its replay, and their gradients
_SUSPECT = 4


class Entry(NamedTuple):
    """Holds what a plan expects on entering a block."""

    level: int = 0  # of the activations
    rise: int = 0  # from there to the peak, if this block runs as planned and the later ones keep only their inputs


class MemoryGuard:
    """Acts at the last block that is still early enough. Blocks that take more than planned may well go on so."""

    def __init__(
        self,
        watch: MemoryWatch,
        entries: Mapping[str, Entry],
        offload: ActivationOffload | None,
        *,
        may_recompute: bool,
    ) -> None:
        self.recomputed: set[str] = set()  # against the plan
        self.are_gradients_final = False  # so a wrong one would outlast a repeat of the step
        self._watch, self._entries, self._offload, self._may_recompute = watch, entries, offload, may_recompute
        self._unplanned: int | None = None  # the memory in use beyond the activations, at the last block
        self._is_exact = False  # else that includes freed memory, which is costly to return
        self._extra = 0

    def make_room(self, block: str, *, could_keep_less: bool) -> bool:
        """Returns whether the block must be recomputed, though the plan keeps its activations."""
        if self._offload and self._offload.is_usable:
            self._offload.make_room()
        elif could_keep_less and self._may_recompute and self._is_due(block):
            self.recomputed.add(block)
            return True
        return False

    def _is_due(self, block: str) -> bool:
        watch, entry, before = self._watch, self._entries.get(block, Entry()), self._unplanned
        level = watch.level()
        growth = 0 if before is None else max(level - entry.level - before, 0)
        if self._is_exact or level + entry.rise + _SUSPECT * growth > watch.budget:
            level = watch.settled()
            if self._is_exact and before is not None:
                self._extra = max(self._extra, level - entry.level - before)
            self._is_exact = True
        self._unplanned = level - entry.level
        return level + entry.rise + _COPIES * self._extra > watch.budget
