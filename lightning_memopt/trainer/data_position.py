"""Saves and restores what Lightning does not: the position in the data, and the random streams."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer, TrainingLoop
from lightning_memopt.device.random import set_random_state
from lightning_memopt.errors import Notices
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.trainer.sampling import Order, RestOfEpoch, Sampling, is_resumable


class Progress:
    """Tracks the position in the data during one `fit`. A tensor-parallel group shares its data and its streams."""

    def __init__(self, trainer: Trainer, ranks: Ranks, notices: Notices) -> None:
        self._trainer, self._ranks, self._notices = trainer, ranks, notices
        self._obstacle = lightning.obstacle_to(lightning.DATA_POSITION, trainer)
        self._loop = TrainingLoop(trainer)
        self._saved: Mapping[str, Any] | None = None
        self._has_begun = False
        self._at_the_end: tuple[Sampling | None, RestOfEpoch | None] | None = None

    def following(self) -> AbstractContextManager[None]:
        if self._obstacle:
            return nullcontext()
        return lightning.before_training_loop(self._trainer, self._before_training)

    def end(self) -> None:
        """Notes the loader's sampler before the strategy lets go of it, for a checkpoint that follows `fit`."""
        if not self._obstacle:
            self._at_the_end = self._current()

    def position(self) -> dict[str, Any] | None:
        """Returns the entry for a checkpoint. `samples` counts over all ranks, from the start of the epoch."""
        sampling, rest = (None, None) if self._obstacle else self._current()
        if sampling is None:
            return None
        order, samples = sampling.order(_default_seed()), self._loop.batches * sampling.global_batch_size
        if rest and rest.epoch == self._loop.epoch:
            samples = rest.offsets[self._loop.batches - rest.skipped]
            is_own = rest.order.generator_state is not None and order.generator_state is not None
            order = replace(rest.order, generator_state=order.generator_state) if is_own else rest.order
        return vars(order) | {
            "length": sampling.length,
            "samples": samples,
            "samples_per_batch": sampling.global_batch_size,
            "accumulate": self._trainer.accumulate_grad_batches,
        }

    def _current(self) -> tuple[Sampling | None, RestOfEpoch | None]:
        """Describes the Trainer's loader. Nothing of it is kept, so one that is reloaded goes with its workers."""
        loader: Any = self._trainer.train_dataloader
        if self._at_the_end:
            return self._at_the_end
        if rest := RestOfEpoch.behind(loader):
            return rest.sampling, rest
        return Sampling(loader) if is_resumable(loader, self._ranks.size) else None, None

    def resume_from(self, section: Mapping[str, Any]) -> None:
        """Keeps `section` until training begins. It is the checkpoint's `memopt` entry, with `world_size` if known."""
        if self._obstacle:
            self._notices.say("data", f"{self._obstacle}. As in plain Lightning the loader starts over.")
        if not self._has_begun:  # else a tuner is undoing its trial
            self._saved = section

    def restore_random_streams(self) -> None:
        streams, data = (self._saved or {}).get("random_states", []), self._ranks.data
        if len(streams) == data.size:
            set_random_state(streams[data.rank], self._trainer.strategy.root_device)
        self._saved = None

    def _before_training(self) -> None:
        """Restores the position in the data, once the Trainer has its loader and has restored its counters."""
        self._has_begun = True
        if self._saved is None or self._loop.epoch < 0:
            return
        sampling, _ = self._current()
        position = self._usable_position(sampling) if sampling else None
        if sampling and position:
            sampling.adopt(_order_in(position, sampling))
        if self._loop.has_finished_epoch:
            self._loop.continue_after_epoch()
        elif sampling and position:
            self._continue_epoch(sampling, position)
        elif not hasattr(self._trainer.train_dataloader, "state_dict"):
            self._notices.say(
                "data",
                "The checkpoint was saved in the middle of an epoch, and the position in the data cannot be restored: "
                "as in plain Lightning the loader starts over, for the batches that were left. Restoring it needs a "
                "map-style dataset with the DataLoader's own sampler, and a checkpoint that has its world size.",
            )

    def _usable_position(self, sampling: Sampling) -> Mapping[str, Any] | None:
        assert self._saved is not None
        position, accumulate = self._saved.get("position"), self._trainer.accumulate_grad_batches
        if position is None and "position" not in self._saved and (ranks := self._saved.get("world_size")):
            per_batch = (sampling.batch_size or 1) * ranks
            position = {
                "seed": sampling.order(_default_seed()).seed,
                "length": sampling.length,
                "samples": self._loop.batches * per_batch,
                "samples_per_batch": per_batch,
                "accumulate": accumulate,
            }
            if not self._loop.has_finished_epoch:
                self._notices.say(
                    "data",
                    f"The checkpoint has no position in the data. It is taken as {position['samples']} samples into "
                    f"the epoch, which holds if its {ranks} ranks had this run's seed and batch size per device.",
                )
        if position is None:
            return None
        then = position["samples_per_batch"] * position["accumulate"]
        if then != (now := sampling.global_batch_size * accumulate):
            self._notices.say(
                "global batch",
                f"The global batch changes from {then} samples a step to {now}. To keep it, change the batch size "
                "or `accumulate_grad_batches`.",
            )
        return position if position["length"] == sampling.length else None

    def _continue_epoch(self, sampling: Sampling, position: Mapping[str, Any]) -> None:
        assert self._saved is not None
        same_layout = position["samples_per_batch"] == sampling.global_batch_size
        same_layout &= self._saved.get("world_size") == self._ranks.data.size
        loop, order = self._loop, _order_in(position, sampling)
        rest = RestOfEpoch(sampling, order, loop.epoch, position["samples"], same_layout=same_layout)
        if rest.repeats:
            self._notices.say(
                "data", f"Fewer samples are left in the epoch than ranks, so {rest.repeats} are repeated."
            )
        loop.continue_epoch(rest.loader(lambda: loop.ended_epochs == rest.epoch), rest.skipped)


def _order_in(position: Mapping[str, Any], sampling: Sampling) -> Order:
    """Returns the order of the samples that a saved position describes.

    Format version 1 knew only the `DistributedSampler`, and the one that Lightning injects always shuffles.
    """
    shuffle = position.get("shuffle", sampling.sampler.shuffle if sampling.is_distributed else True)
    return Order(position["seed"], shuffle, position.get("sampler_state"), position.get("generator_state"))


def _default_seed() -> int:
    """Returns the seed that Lightning gives the sampler that it injects."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
