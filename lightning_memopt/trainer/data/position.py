"""The position in all of the Trainer's training loaders, for each data-parallel rank."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_memopt._compat.lightning import TrainingLoop
from lightning_memopt._compat.torch import drop_workers, has_live_workers
from lightning_memopt.device.random import RandomState, set_random_state
from lightning_memopt.errors import CheckpointError, Notices
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.trainer.data.loader import Mark, TrackedLoader
from lightning_memopt.trainer.data.sampling import Order, RestOfEpoch
from lightning_memopt.trainer.data.state import LoaderState, States

_HOST = torch.device("cpu")
_STARTING_OVER = "as in plain Lightning the loader starts over, for the batches that were left"
_WAY_OUT = (
    'To start the epoch\'s data over instead, add `del checkpoint["memopt"]["data"]` to the module\'s '
    "`on_load_checkpoint`."
)


@dataclass(frozen=True)
class _Point:
    """Where the loaders and the random streams were just before a fetch."""

    marks: list[Mark]
    combined: dict[str, Any]
    random: RandomState


class DataPosition:
    """Keeps the latest few points: Lightning fetches a stream's batches one ahead, and a save may have to go back."""

    def __init__(self, loop: TrainingLoop, group: Group, notices: Notices) -> None:
        self._loop, self._group, self._notices = loop, group, notices
        self.loaders: list[TrackedLoader] = []
        self._first_seen: list[States] = []
        self._points: deque[_Point] = deque()
        self._fetches = 0  # in this epoch

    def track(self, loaders: Sequence[Any], *, is_paused: bool) -> None:
        known = dict(enumerate(self.loaders))
        self._first_seen += [{} for _ in loaders[len(self._first_seen) :]]
        self.loaders = [
            known[index]
            if index in known and known[index].loader is loader
            else TrackedLoader(loader, self._group.size, self._group.rank, self._first_seen[index])
            for index, loader in enumerate(loaders)
        ]
        self.pause(is_paused)

    def pause(self, is_paused: bool) -> None:
        for loader in self.loaders:
            loader.is_paused = is_paused

    @property
    def is_paused(self) -> bool:
        return any(loader.is_paused for loader in self.loaders)

    def close(self) -> None:
        self.loaders = []
        self._points.clear()
        if not self._loop.has_validated:  # else Lightning ends the workers
            for loader in filter(has_live_workers, self._loop.validation_loaders):
                drop_workers(loader)

    def before_pass(self) -> None:
        self._points.clear()
        self._fetches = 0

    def go_on(self, own: Mapping[str, Any] | None) -> None:
        """Has Lightning fetch from the loaders as they are. `own` is what this rank saved, if that holds unchanged."""
        if own and own["before_prefetch"]:
            set_random_state(own["before_prefetch"], _HOST)
        self._loop.fetch_on(own["combined"] if own else None)
        self._fetches = self._loop.batches + self._loop.prefetches

    def before_fetch(self) -> None:
        self._fetches += 1
        self._points.append(self._point())
        while len(self._points) > self._loop.accumulation + 1:
            self._points.popleft()

    def _point(self, *, is_saved: bool = False) -> _Point:
        marks = [loader.mark(is_prefetched=self._loop.prefetches, is_saved=is_saved) for loader in self.loaders]
        return _Point(marks, self._loop.combined_state(), RandomState())

    # Saving

    @property
    def is_in_batch(self) -> bool:
        """Tells whether a batch has been asked for, and not yet trained on."""
        loop = self._loop
        return not loop.passes_iterator and self._fetches - loop.prefetches > loop.batches

    def reach(self) -> int:
        """Returns by how many batches a save can go back."""
        return 0 if self._loop.passes_iterator else max(len(self._points) - self._loop.prefetches, 0)

    def as_saved(self, back: int) -> tuple[dict[str, Any], RandomState | None]:
        """Returns this rank's position `back` batches ago, and the random streams as they were then."""
        steps = min(back + self._loop.prefetches, len(self._points))
        point = self._points[-steps] if steps else self._point(is_saved=True)
        saved = {
            "loaders": [loader.as_saved(mark) for loader, mark in zip(self.loaders, point.marks, strict=True)],
            "combined": point.combined,
            "before_prefetch": point.random.as_saved(_HOST) if self._loop.prefetches else None,
        }
        return saved, self._points[-back].random if back else None

    def of_validation(self) -> list[dict[str, Any]]:
        """A validation starts from its first batch, but its loaders may have generators of their own."""
        return [
            {"generators": LoaderState(loader, first_seen={}).own_streams(), "has_workers": has_live_workers(loader)}
            for loader in self._loop.validation_loaders
        ]

    # Restoring

    def restore_validation(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for loader, entry in zip(self._loop.validation_loaders, saved, strict=False):
            if entry["has_workers"] and getattr(loader, "persistent_workers", False):
                iter(loader)  # starting them draws from the global stream, which the saved run has behind it
            LoaderState(loader, first_seen={}).restore(entry["generators"])

    @property
    def samples_per_batch(self) -> int:
        return _samples_per_batch(self.loaders[0].layout())

    def scale_of(self, saved: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
        """Returns the samples in a batch of all ranks, then and now."""
        return _samples_per_batch(saved[0]["loaders"][0]["layout"]), self.samples_per_batch

    def knows_batch_size(self, saved: Sequence[Mapping[str, Any]]) -> bool:
        """A loader that does not batch may yield samples, or batches of any size."""
        first = saved[0]["loaders"][0]
        return bool(first["layout"]["batch size"] or (first["position"] and self.loaders[0].sampling))

    def fits(self, saved: Sequence[Mapping[str, Any]]) -> bool:
        """Tells whether this run has the saved one's data, as far as its size shows."""
        return [each["length"] for each in saved[0]["loaders"]] == [loader.length for loader in self.loaders]

    def restore(self, saved: Sequence[Mapping[str, Any]], back: int) -> Mapping[str, Any] | None:
        """Returns what this rank saved, or None if the layout has changed. Only then does it go `back` batches."""
        loop, is_same_size = self._loop, len(saved) == self._group.size
        own = saved[self._group.rank * is_same_size]
        skipped = {}
        for index, (loader, entry) in enumerate(zip(self.loaders, own["loaders"], strict=True)):
            try:
                skipped[loader] = self._restore(loader, entry, saved[0]["loaders"][index], back)
            except CheckpointError as error:
                which = f"training loader {index}" if len(self.loaders) > 1 else "the training loader"
                which += f", a {type(loader.loader).__name__},"
                raise CheckpointError(f"The position of {which} cannot be restored: {error}. {_WAY_OUT}") from error
        if all(count is None for count in skipped.values()):
            return own
        then, now = self.scale_of(saved)
        if self.knows_batch_size(saved):
            loop.scale_total_batches(back, then, now)
        if not loop.has_finished_epoch:
            batches = (loop.batches - back) * then // now
            # The loader that sets the epoch's length knows best, as its last batch may have been joined or padded.
            leading = [count for each, count in skipped.items() if count is not None and loop.sets_length(each.loader)]
            loop.set_batches(leading[0] if leading else batches)
        return None

    def _restore(
        self, loader: TrackedLoader, saved: Mapping[str, Any], first: Mapping[str, Any], back: int
    ) -> int | None:
        """Returns the batches that the loader is past, if it counts them anew. `first` is what the first rank saved."""
        layout, is_finished = loader.layout(), self._loop.has_finished_epoch
        if saved["layout"] == layout and "anchor" in saved and (loader.outlives_epochs or not is_finished):
            loader.replay(saved)
            if saved["log"]["has_gaps"] and not saved["anchor"]["batches"]:
                self._notices.say(
                    "data",
                    "The training loader shares a global random stream with the model. If that decides which samples "
                    "it yields, the rest of this epoch has other ones. Give the dataset its own generator, or workers.",
                )
            if not getattr(loader.loader, "in_order", True) and not is_finished:
                self._notices.say("data", "With `in_order=False` a few samples may be repeated, and as many left out.")
            return None
        changes = ", ".join(
            f"{name} from {value} to {layout[name]}" for name, value in saved["layout"].items() if value != layout[name]
        )
        if is_finished:
            loader.adopt(saved)
            if saved["layout"]["state"] and not saved["position"]:
                self._notices.say(
                    "data",
                    f"The training loader's state does not hold with a change of {changes}, so it starts afresh.",
                )
            return 0
        if (position := first["position"]) and loader.sampling and loader.sampling.can_list(Order.of(position)):
            loader.adopt(saved)
            offset = max(position["samples"] - back * _samples_per_batch(saved["layout"]), 0)
            return self._noting_repeats(loader.deal(Order.of(position), self._loop.epoch, offset))
        if rebatched := loader.rebatched(saved, max(saved["batches"] - back, 0)):
            loader.replay(rebatched)
            return rebatched["batches"]
        raise CheckpointError(
            f"this run changes its {changes}, and only a map-style dataset's samples can be dealt out anew. "
            "Finish the epoch with the saved settings"
        )

    def _noting_repeats(self, rest: RestOfEpoch) -> int:
        if rest.repeats:
            self._notices.say(
                "data", f"Fewer samples are left in the epoch than ranks, so {rest.repeats} are repeated."
            )
        return rest.skipped

    def start_over(self, reason: str) -> None:
        if not self._loop.has_finished_epoch and self._loop.batches:
            self._notices.say(
                "data", f"The checkpoint was saved in the middle of an epoch, and {reason}: {_STARTING_OVER}."
            )

    # Checkpoints of other strategies, and of format versions 1 to 3

    def restore_by_samples(self, section: Mapping[str, Any]) -> int | None:
        """Returns the samples in the saved run's optimizer step, if they are known."""
        loop, ranks = self._loop, section["world_size"]
        [loader, *others] = self.loaders
        position, sampling = section.get("position"), None if others or loader.is_stateful else loader.sampling
        if sampling and sampling.custom is None and ranks and "position" not in section and "progress" not in section:
            per_batch = (sampling.batch_size or 1) * ranks
            position = {"seed": sampling.seed, "length": loader.length}
            position |= {"samples": loop.batches * per_batch, "samples_per_batch": per_batch}
            if not loop.has_finished_epoch:
                self._notices.say(
                    "data",
                    f"The checkpoint has no position in the data. It is taken as {position['samples']} samples into "
                    f"the epoch, which holds if its {ranks} ranks had this run's seed and batch size per device.",
                )
        if not (sampling and position and position["length"] == loader.length):
            if "progress" in section or not all(each.is_stateful for each in self.loaders):
                self.start_over("has no position in this data")
            elif max(ranks, self._group.size) > 1:
                self._notices.say("data", "The checkpoint has only the first rank's loader state, which all ranks get.")
            return None
        # Format version 1 knew only the `DistributedSampler`, and the one that Lightning injects always shuffles.
        order = Order.of({"shuffle": not sampling.is_distributed or sampling.sampler.shuffle, **position})
        sampling.adopt(order)
        if not loop.has_finished_epoch:
            is_same = (ranks, position["samples_per_batch"]) == (self._group.size, sampling.global_batch_size)
            is_same &= position["samples"] % sampling.global_batch_size == 0
            loop.set_batches(self._noting_repeats(loader.deal(order, loop.epoch, position["samples"], padded=is_same)))
        return position["samples_per_batch"] * position.get("accumulate", loop.accumulation)


def _samples_per_batch(layout: Mapping[str, Any]) -> int:
    return layout["ranks"] * (layout["batch size"] or 1)
