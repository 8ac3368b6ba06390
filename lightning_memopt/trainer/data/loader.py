"""Follows one training loader, and brings it back to a saved position.

A position is an anchor that the loader can jump to, and a number of batches that it then loads and drops. A map-style
loader jumps by passing over indices, and one with a `state_dict` by that. Any other starts the epoch again.
"""

import copy
import time
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from types import FunctionType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from lightning_memopt._compat.scoped import attributes, pickled_as
from lightning_memopt._compat.torch import drop_workers
from lightning_memopt.device.random import keeping_random_state
from lightning_memopt.errors import CheckpointError
from lightning_memopt.trainer.data.indices import Indices
from lightning_memopt.trainer.data.sampling import (
    Order,
    RestOfEpoch,
    Sampling,
    has_usual_batches,
    is_map_style,
    sampler_of,
)
from lightning_memopt.trainer.data.state import DrawLog, LoaderState, States, as_text, forget_loaded_state
from lightning_memopt.trainer.data.workers import WorkerStreams

_FREE_SECONDS, _MOST_OF_THE_TIME = 1e-3, 0.02  # that a loader's `state_dict` may take between two saves
_END = object()


@dataclass(frozen=True)
class Anchor:
    batches: int = 0
    state: Any = None  # the loader's own
    workers: tuple[str, ...] | None = None  # their random streams
    turn: int = 0
    indices: Any = None  # of the batch before; in a checkpoint, their checksum


@dataclass(frozen=True)
class Mark:
    """A position as it is noted before each batch, which must be cheap."""

    batches: int
    is_exhausted: bool
    anchor: Anchor
    generators: States
    log: DrawLog
    rest: RestOfEpoch | None


class TrackedLoader:
    """Stands for a loader within Lightning's `CombinedLoader`, and is its own iterator."""

    def __init__(self, loader: Any, ranks: int, rank: int, first_seen: States) -> None:
        self.loader, self._ranks, self._first_seen = loader, ranks, first_seen
        self.sampling = Sampling.of(loader, ranks, rank)
        self.is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.is_paused = False  # it yields nothing, and leaves the loader alone
        self._worker_count = loader.num_workers if isinstance(loader, DataLoader) else 0
        self._is_persistent = bool(self._worker_count and loader.persistent_workers)
        # A generator goes on from one epoch to the next.
        self._is_one_pass = isinstance(loader, Iterator) and not isinstance(type(loader).__iter__, FunctionType)
        self._state = LoaderState(loader, first_seen=first_seen)
        self._log = DrawLog(self._state)
        self._anchor = self._earlier_anchor = Anchor()
        self._iterator: Iterator[Any] = iter(())
        self._indices: Indices | None = None
        self._workers: WorkerStreams | None = None
        self._rest: RestOfEpoch | None = None
        self._batches, self._next_snapshot = 0, 0.0
        self._is_exhausted = self._is_fresh = self._jumps = self._is_ready = self._has_loaded_state = False

    def __len__(self) -> int:
        return len(self.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self.loader)

    def __iter__(self) -> "TrackedLoader":
        is_ready, self._is_ready = self._is_ready, False
        if is_ready or self.is_paused or (self._is_one_pass and self._batches):
            return self
        has_loaded_state, self._has_loaded_state = self._has_loaded_state, False
        if has_loaded_state and forget_loaded_state(self.loader) and self._workers and self._is_persistent:
            self._workers.begin_epoch()
            anchor, self._workers = Anchor(workers=self._workers.latest), None
            drop_workers(self.loader)
            with keeping_random_state():  # the unbroken run draws no seed for new workers
                self._begin(anchor=anchor)
        else:
            self._begin()
        return self

    def __next__(self) -> Any:
        is_fresh, self._is_fresh = self._is_fresh, False
        try:
            with self._standing_in() if is_fresh else nullcontext():  # `__iter__` may be a generator
                if not (self._batches or self._jumps):
                    self._log.start("first batch")
                if self._jumps or self._worker_count:
                    batch = next(self._iterator)
                else:
                    batch = self._log.draw(f"batch {self._batches}", self._iterator.__next__)
        except StopIteration:
            self._is_exhausted = True
            raise
        finally:
            self._log.end()
        self._batches += 1
        if self._workers:
            self._workers.note_batch()
        return batch

    # Saving

    def mark(self, *, is_prefetched: bool, is_saved: bool) -> Mark:
        """Workers take turns from the first, so an anchor lies at the end of a round.

        A loader's own state is taken ahead of a save only where it would be too late at the save.
        """
        batches, is_round = self._batches, self._batches % (self._worker_count or 1) == 0
        is_new = batches > self._anchor.batches or (self.is_stateful and self._anchor.state is None)
        # Such a loader draws its seed only with its first batch, so a replay has to include one.
        starts_late = isinstance(self.loader, DataLoader) and isinstance(self._iterator, GeneratorType)
        if is_round and is_new and not (self._is_exhausted or self._rest):
            self._earlier_anchor = self._anchor
            is_wanted = is_prefetched or self._worker_count > 1 or starts_late
            is_wanted &= time.monotonic() >= self._next_snapshot
            if self.is_stateful and (is_wanted or is_saved or not batches):
                with nullcontext() if is_saved else suppress(Exception):  # Lightning would not have asked now
                    self._anchor = replace(self._anchor_here(), state=self._snapshot())
            elif self._jumps:
                self._anchor = self._anchor_here()
        is_too_late = starts_late and self.is_stateful and 0 < batches == self._anchor.batches
        anchor = self._earlier_anchor if is_too_late else self._anchor
        return Mark(batches, self._is_exhausted, anchor, self._state.own_streams(), self._log, self._rest)

    def as_saved(self, mark: Mark) -> dict[str, Any]:
        saved = {"layout": self.layout(), "length": self.length, "batches": mark.batches, "position": None}
        saved |= {"generators": mark.generators, "latest": self._state.own_streams() | self._state.attributes()}
        if sampling := self.sampling:
            order, samples = sampling.order(mark.log.starts, self._state), mark.batches * sampling.global_batch_size
            if mark.rest:
                order = mark.rest.order
                samples = mark.rest.offsets[mark.batches - mark.rest.skipped]
            saved["position"] = vars(order) | {"samples": samples}
        if not mark.rest:
            anchor, log = replace(mark.anchor, indices=_checksum(mark.anchor.indices)), mark.log.as_saved()
            if self._jumps and not self._worker_count:  # so nothing has used it
                log["starts"].pop("seed", None)
            if self.is_stateful:
                replayed = {f"batch {number}" for number in range(anchor.batches, mark.batches)}
                kept = [event for event in log["draws"] if event in replayed or event.startswith("index")]
                log |= {"draws": {event: log["draws"][event] for event in kept}}
            saved |= {"anchor": vars(anchor), "log": log, "is_exhausted": mark.is_exhausted}
        return saved

    @property
    def length(self) -> int | None:
        is_sized = is_map_style(self.loader) and hasattr(self.loader.dataset, "__len__")
        return len(self.loader.dataset) if is_sized else None

    def layout(self) -> dict[str, Any]:
        """Returns what a position in batches holds for."""
        loader, is_indexed = self.loader, is_map_style(self.loader)
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
        return {
            "ranks": self._ranks,
            "batch size": batch_size if type(batch_size) is int else None,
            "state": self.is_stateful,
            "sampler": type(sampler_of(loader)).__name__ if is_indexed else None,
            "workers": None if is_indexed and not self.is_stateful else self._worker_count,
        }

    def _anchor_here(self) -> Anchor:
        before = self._indices.of_batch(self._batches - 1) if self._jumps and self._indices is not None else None
        streams, turn = (self._workers.latest, self._workers.turn) if self._workers else (None, 0)
        return Anchor(self._batches, None, streams, turn, before)

    def _snapshot(self) -> Any:
        started = time.monotonic()
        state = copy.deepcopy(self.loader.state_dict())
        seconds = time.monotonic() - started
        self._next_snapshot = started + (seconds > _FREE_SECONDS) * seconds / _MOST_OF_THE_TIME
        return state

    # Restoring. After each of these, Lightning's next `iter` leaves the loader where it is.

    def adopt(self, saved: Mapping[str, Any]) -> None:
        """Prepares the epochs to come."""
        if self.sampling and saved["position"]:
            self.sampling.adopt(Order.of(saved["position"]))
        self._state.restore(saved["latest"])
        self._is_ready = True

    @property
    def outlives_epochs(self) -> bool:
        return self.is_stateful or self._is_persistent or self._is_one_pass

    def replay(self, saved: Mapping[str, Any]) -> None:
        """`saved` has this run's layout."""
        anchor = Anchor(**saved["anchor"])
        if anchor.state is not None:
            self.loader.load_state_dict(copy.deepcopy(anchor.state))
            self._has_loaded_state = True
        self._begin(DrawLog(self._state, saved["log"]), anchor)
        if anchor.indices is not None and anchor.indices != _checksum(self._anchor.indices):
            raise CheckpointError(
                "its sampler does not give the saved order again. Seed it, or give it a `generator` or a `set_epoch`"
            )
        while self._batches < saved["batches"]:
            if next(self, _END) is _END:
                raise CheckpointError(f"it ends after {self._batches} of the {saved['batches']} batches that were used")
        if saved["is_exhausted"]:
            next(self, None)
        self._state.restore(saved["generators"])
        self._log.is_replaying, self._is_ready = False, True

    def rebatched(self, saved: Mapping[str, Any], batches: int) -> dict[str, Any] | None:
        """Returns a position after `batches` of the saved ones in this run's batch size, if there is one."""
        layout = self.layout()
        old, new, workers = saved["layout"]["batch size"], layout["batch size"], layout["workers"] or 1
        is_alike = saved["layout"] | {"batch size": new} == layout and has_usual_batches(self.loader)
        if not (is_alike and old and new and "log" in saved) or self.is_stateful or len(saved["log"]["draws"]) > 1:
            return None
        if batches % workers or batches * old % (new * workers):
            return None
        batches = batches * old // new
        anchor = Anchor(batches if saved["anchor"]["batches"] else 0)
        return {**saved, "batches": batches, "anchor": vars(anchor), "log": saved["log"] | {"draws": {}}}

    def deal(self, order: Order, epoch: int, offset: int, *, padded: bool = False) -> RestOfEpoch:
        """Goes on with this rank's share of the samples from `offset` on."""
        assert self.sampling
        generators = self._state.own_streams()
        indices = self.sampling.indices(order, epoch, self._state)
        self._state.restore(generators)
        self._begin(rest=(rest := RestOfEpoch(self.sampling, order, indices, offset, padded=padded)))
        self._is_ready = True
        return rest

    # Starting a pass

    def _begin(self, log: DrawLog | None = None, anchor: Anchor | None = None, rest: RestOfEpoch | None = None) -> None:
        loader, anchor = self.loader, anchor or Anchor()
        if not log:
            self._state = LoaderState(loader, first_seen=self._first_seen)
        self._log, self._rest = log or DrawLog(self._state), rest
        self._batches = rest.skipped if rest else anchor.batches
        self._is_exhausted, self._is_fresh = False, True
        if self._is_persistent and (rest or (log and "sampler" in log.starts)):
            drop_workers(loader)  # any that the user has started take no tasks from us
        self._prepare_workers(anchor)
        indices = self._prepare_indices(anchor)
        self._log.start("loader")
        with self._standing_in():
            self._iterator = iter(loader)
        self._log.end()
        self._jumps = False
        if indices is not None and indices.skipping is not None and not self.is_stateful:
            next(indices.skipping, None)
            self._jumps = is_map_style(loader) and type(loader).__len__ is DataLoader.__len__
        self._anchor = replace(self._anchor_here(), state=anchor.state)

    def _prepare_workers(self, anchor: Anchor) -> None:
        loader = self.loader
        if self._workers and self._is_persistent:
            return self._workers.begin_epoch()
        if not self._worker_count:
            return None
        # The workers of other streams go through their batches again, and so get there by themselves.
        jumps = is_map_style(loader) or (self.is_stateful and hasattr(loader.dataset, "state_dict"))
        if jumps or self._is_persistent:
            is_usable = len(anchor.workers or ()) == self._worker_count and (jumps or not anchor.batches)
            restored, turn = (anchor.workers, anchor.turn) if is_usable else (None, 0)
            self._workers = WorkerStreams(loader, len(self._state.generators), restored, turn)
        return None

    def _sampler_slot(self) -> tuple[Any, str] | None:
        """Returns where the loader keeps the sampler that is to be followed."""
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return None
        outer = loader, "sampler" if loader.batch_sampler is None else "batch_sampler"
        if self._rest or not self.is_stateful:
            return outer
        # Its state counts the indices, and takes for granted that a sampler without a state gives the same ones again.
        has_inner = loader.batch_sampler is not None and has_usual_batches(loader)
        slot = (loader.batch_sampler, "sampler") if has_inner else outer
        return slot if is_map_style(loader) and not hasattr(getattr(*slot), "state_dict") else None

    def _prepare_indices(self, anchor: Anchor) -> Indices | None:
        loader = self.loader
        if not (slot := self._sampler_slot()):
            self._indices = None
            return None
        if self._indices is None or self.is_stateful or not self._is_persistent:
            # PyTorch's samplers draw from shared streams only for their first index.
            is_known = has_usual_batches(loader) and type(sampler_of(loader)).__module__.startswith("torch.")
            self._indices = Indices(getattr(*slot), is_logged=not is_known, is_saved_by_loader=self.is_stateful)
        indices = self._indices
        indices.workers, indices.dealt = self._workers, self._rest.batches if self._rest else None
        indices.skipped, indices.skipping = 0 if self.is_stateful else anchor.batches, None
        indices.recent = deque(maxlen=64 + self._worker_count * (loader.prefetch_factor or 0))
        return indices

    def _standing_in(self) -> AbstractContextManager[Any]:
        """The loader's iterator takes what it needs when it is made, so the user's loader is changed only for that."""
        stack, slot = ExitStack(), self._sampler_slot()
        if slot and self._indices is not None:
            stack.enter_context(attributes(slot[0], **{slot[1]: self._indices}))
            stack.enter_context(attributes(self._indices, log=self._log))
        if workers := self._workers:
            stack.enter_context(attributes(self.loader, worker_init_fn=workers.initialize, collate_fn=workers.collate))
        return stack


def _checksum(indices: Any) -> int | None:
    return None if indices is None else zlib.crc32(as_text(indices).encode())
