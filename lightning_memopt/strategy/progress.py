"""What Lightning does not save: the position in the data, and the random streams."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch

from lightning_memopt._notices import Notices
from lightning_memopt.parallel.groups import Group
from lightning_memopt.strategy.lightning_internals import TrainingLoop
from lightning_memopt.strategy.sampling import RestOfEpoch, is_resumable, samples_per_step


class Progress:
    """Of one `fit`. It knows only data-parallel ranks: those of a tensor-parallel group share data and streams."""

    def __init__(self, trainer: pl.Trainer, data: Group, notices: Notices) -> None:
        self._data = data
        self._trainer, self._loop, self._notices = trainer, TrainingLoop(trainer), notices
        self._saved: Mapping[str, Any] | None = None
        self._loader: Any = None
        self._rest: RestOfEpoch | None = None
        self._skipped = 0  # batches of the resumed epoch, as this run counts them

    def position(self) -> dict[str, int] | None:
        """For a checkpoint. `samples` counts over all ranks, from the start of the epoch."""
        loader: Any = self._trainer.train_dataloader
        batches = self._loop.batches
        loader = self._loader if self._rest and self._rest.is_applied_to(loader) else loader
        if not is_resumable(loader):
            return None
        samples = batches * samples_per_step(loader)
        if self._rest and self._rest.epoch == self._loop.epoch:
            samples = self._rest.offsets[batches - self._skipped]
        return {
            "seed": loader.sampler.seed,
            "length": len(loader.dataset),
            "samples": samples,
            "samples_per_batch": samples_per_step(loader),
            "accumulate": self._trainer.accumulate_grad_batches,
        }

    def resume_from(self, section: Mapping[str, Any]) -> None:
        """`section` is the checkpoint's `memopt` entry, and `world_size` if the writer recorded that."""
        self._saved = section

    def before_training(self) -> None:
        """Call once the Trainer has its loader and has restored its counters."""
        loader = self._loader = self._trainer.train_dataloader
        if self._saved is None or self._loop.epoch < 0:
            return
        position = self._usable_position(loader)
        if self._loop.has_finished_epoch:
            self._loop.continue_after_epoch()
        elif position:
            self._continue_epoch(loader, position)
        elif not hasattr(loader, "state_dict"):
            self._notices.say(
                "data",
                "The checkpoint was saved in the middle of an epoch, and the position in the data cannot be restored: "
                "as in plain Lightning the loader starts over, for the batches that were left. Restoring it needs a "
                "map-style dataset whose sampler is left to Lightning, and a checkpoint that has its world size.",
            )

    def restore_random_streams(self) -> None:
        streams = (self._saved or {}).get("random_states", [])
        if len(streams) == self._data.size:
            set_random_state(streams[self._data.rank], self._trainer.strategy.root_device)
        self._saved = None

    def _usable_position(self, loader: Any) -> Mapping[str, int] | None:
        assert self._saved is not None
        if not is_resumable(loader):
            return None
        position = self._saved.get("position")
        if position is None and "position" not in self._saved and (ranks := self._saved.get("world_size")):
            per_batch = (loader.batch_size or 1) * ranks
            position = {**self.position(), "samples": self._loop.batches * per_batch, "samples_per_batch": per_batch}  # type: ignore[dict-item]
            if not self._loop.has_finished_epoch:
                self._notices.say(
                    "data",
                    f"The checkpoint has no position in the data. It is taken as {position['samples']} samples into "
                    f"the epoch, which holds if its {ranks} ranks had this run's seed and batch size per device.",
                )
        if position is None:
            return None
        then = position["samples_per_batch"] * position["accumulate"]
        if then != (now := samples_per_step(loader) * self._trainer.accumulate_grad_batches):
            self._notices.say(
                "global batch",
                f"The global batch changes from {then} samples a step to {now}. To keep it, change the batch size "
                "or `accumulate_grad_batches`.",
            )
        if position["length"] != len(loader.dataset):
            return None
        loader.sampler.seed = position["seed"]
        return position

    def _continue_epoch(self, loader: Any, position: Mapping[str, int]) -> None:
        assert self._saved is not None
        same_layout = position["samples_per_batch"] == samples_per_step(loader)
        same_layout &= self._saved.get("world_size") == self._data.size
        rest = self._rest = RestOfEpoch(loader, self._loop.epoch, position["samples"], same_layout=same_layout)
        if rest.repeats:
            self._notices.say(
                "data", f"Fewer samples are left in the epoch than ranks, so {rest.repeats} are repeated."
            )
        self._skipped = len(loader) - len(rest.batches)
        self._loop.continue_epoch(rest.applied_to(loader), self._skipped)


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that `weights_only=True` loads."""
    version, words, gaussian = random.getstate()
    name, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gaussian),
        "numpy": (name, torch.from_numpy(np.asarray(keys).astype(np.int64)), *rest),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Unlike Lightning's `isolate_rng`, also after an exception."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"].clone())
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)
