"""The rest of an interrupted epoch, dealt out to however many ranks there now are."""

import copy
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def is_resumable(loader: Any) -> bool:
    """Whether its order follows from a seed and an epoch, as it does when the sampler is left to Lightning."""
    return (
        isinstance(loader, DataLoader)
        and not hasattr(loader, "state_dict")
        and type(loader.sampler) is DistributedSampler
        and type(loader.batch_sampler) in (BatchSampler, type(None))
    )


def samples_per_step(loader: DataLoader[Any]) -> int:
    """Over all ranks, in one batch each."""
    return (loader.batch_size or 1) * loader.sampler.num_replicas  # type: ignore[attr-defined]


class RestOfEpoch:
    """This rank's batches of the samples from `offset` on. `same_layout` gives those of the unbroken run."""

    def __init__(self, loader: DataLoader[Any], epoch: int, offset: int, *, same_layout: bool) -> None:
        sampler: Any = loader.sampler
        sampler.set_epoch(epoch)
        self.epoch = epoch
        self.repeats = 0
        full = samples_per_step(loader)
        if same_layout and offset % full == 0:
            self.batches = list(islice(loader.batch_sampler or ([index] for index in sampler), offset // full, None))
            self.offsets = [offset + full * count for count in range(len(self.batches) + 1)]
            return
        ranks = sampler.num_replicas
        order: list[int] = list(DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed + epoch))
        rest = order[offset:]
        edges = list(range(0, len(rest) + 1, full))
        if (left := len(rest) % full) and not loader.drop_last:
            if left < ranks and len(edges) > 1 and loader.batch_size:
                # Every rank needs a sample in the last step. It borrows from the one before, or joins it.
                edges[-1:] = [len(rest) - ranks] if loader.batch_size > 1 else []
            elif left < ranks:
                self.repeats = ranks - left
                rest += (rest * ranks)[: self.repeats]
            edges.append(len(rest))
        self.batches = [rest[start:stop][sampler.rank :: ranks] for start, stop in pairwise(edges)]
        self.offsets = [offset + edge for edge in edges]  # the samples seen before each batch

    def applied_to(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A copy of `loader` that yields these batches in this epoch, and its usual ones in any other."""
        resumed = copy.copy(loader)
        if loader.batch_sampler is None:
            replaced = {
                "sampler": _Once(self.epoch, [index for [index] in self.batches], loader.sampler, loader.sampler)
            }
        else:
            replaced = {"batch_sampler": _Once(self.epoch, self.batches, loader.batch_sampler, loader.sampler)}
        vars(resumed).update(replaced, _iterator=None)  # a DataLoader refuses to have these set
        return resumed

    @staticmethod
    def is_applied_to(loader: Any) -> bool:
        return any(isinstance(getattr(loader, name, None), _Once) for name in ("sampler", "batch_sampler"))


class _Once:
    def __init__(self, epoch: int, indices: list[Any], usual: Any, sampler: Any) -> None:
        self._epoch, self._indices, self._usual, self.sampler = epoch, indices, usual, sampler

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._indices if self.sampler.epoch == self._epoch else self._usual)

    def __len__(self) -> int:
        return len(self._usual)
