"""Reproduces the order of an epoch's samples, and deals the rest of an interrupted epoch to any number of ranks."""

import copy
import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler


@dataclass(frozen=True)
class Order:
    """Says how an epoch was shuffled: by a `DistributedSampler` with `seed`, by a `RandomSampler`, or not at all."""

    seed: int
    shuffle: bool
    sampler_state: Tensor | None = None  # of the generator that a RandomSampler drew from, just before it did
    generator_state: Tensor | None = None  # of that generator when saving, unless it is PyTorch's default one

    def indices(self, length: int, epoch: int) -> list[int]:
        samples: Any = range(length)
        if self.sampler_state is None:
            return list(DistributedSampler(samples, 1, 0, self.shuffle, self.seed + epoch))
        if self.generator_state is not None:
            return list(RandomSampler(samples, generator=torch.Generator().set_state(self.sampler_state.clone())))
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.sampler_state.clone())
            return list(RandomSampler(samples))


class _Recorded:
    """Stands for a `RandomSampler`, draws what that draws, and notes the state that it began the epoch from."""

    def __init__(self, sampler: RandomSampler, is_training: Callable[[], bool]) -> None:
        self.original, self._is_training = sampler, is_training
        self.began_from: Tensor | None = None

    def __iter__(self) -> Iterator[int]:
        if self._is_training():  # the same loader may serve for validation
            self.began_from = (self.original.generator or torch.default_generator).get_state()
        yield from self.original

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self.original],)


def recording_order(loader: DataLoader[Any], is_training: Callable[[], bool]) -> AbstractContextManager[Any]:
    """Until the context ends the order of a loader with `shuffle=True` can be saved. That keeps no loader alive."""
    sampler, stack = _sampler_of(loader), ExitStack()
    is_permutation = type(sampler) is RandomSampler and not sampler.replacement
    if is_permutation and _has_usual_batches(loader) and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        owner = loader if loader.batch_sampler is None else loader.batch_sampler
        vars(owner)["sampler"] = _Recorded(sampler, is_training)  # a DataLoader refuses to have it set
        stack.callback(_stop_recording, weakref.ref(owner))
    return stack


def _stop_recording(reference: Callable[[], Any]) -> None:
    if (owner := reference()) is not None and isinstance(owner.sampler, _Recorded):
        vars(owner)["sampler"] = owner.sampler.original


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _has_usual_batches(loader: DataLoader[Any]) -> bool:
    return not hasattr(loader, "state_dict") and type(loader.batch_sampler) in (BatchSampler, type(None))


def is_resumable(loader: Any, world_size: int) -> bool:
    """Returns whether an `Order` describes the loader. On several ranks, Lightning's injected sampler is needed."""
    kinds = (DistributedSampler, *(_Recorded, SequentialSampler) * (world_size == 1))
    return isinstance(loader, DataLoader) and _has_usual_batches(loader) and type(_sampler_of(loader)) in kinds


class Sampling:
    """Describes a loader that `is_resumable` in the same terms, whichever sampler it has."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.sampler = loader, _sampler_of(loader)
        self.is_distributed = isinstance(self.sampler, DistributedSampler)
        self.rank: int = self.sampler.rank if self.is_distributed else 0
        self.ranks: int = self.sampler.num_replicas if self.is_distributed else 1
        self.length: int = len(loader.dataset)  # type: ignore[arg-type]
        self.batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        self.drop_last: bool = getattr(loader.batch_sampler, "drop_last", False)
        self.global_batch_size = (self.batch_size or 1) * self.ranks
        self.generator: torch.Generator | None = getattr(self.sampler, "generator", None)

    def order(self, default_seed: int) -> Order:
        if self.is_distributed:
            return Order(self.sampler.seed, self.sampler.shuffle)
        if isinstance(self.sampler, _Recorded):
            own = self.generator.get_state() if self.generator else None
            return Order(default_seed, True, self.sampler.began_from, own)
        return Order(default_seed, False)

    def adopt(self, order: Order) -> None:
        """Makes the epochs to come those of the run that saved `order`, as far as the samplers are alike."""
        if self.is_distributed:
            self.sampler.seed = order.seed
        elif self.generator and order.generator_state is not None:
            self.generator.set_state(order.generator_state.clone())

    def can_repeat(self, order: Order) -> bool:
        if self.is_distributed:
            return order.sampler_state is None and order.shuffle == self.sampler.shuffle
        return bool(self.generator) and order.sampler_state is not None and order.generator_state is not None


class RestOfEpoch:
    """Holds this rank's batches of the samples from `offset` on. `same_layout` gives those of the unbroken run."""

    def __init__(self, sampling: Sampling, order: Order, epoch: int, offset: int, *, same_layout: bool) -> None:
        self.epoch, self.order = epoch, order
        self.repeats = 0
        self.sampling = sampling
        self._dealt: list[list[int]] | None = None
        full, ranks, count = sampling.global_batch_size, sampling.ranks, len(sampling.loader)
        if same_layout and offset % full == 0 and sampling.can_repeat(order):
            self.skipped = min(offset // full, count)
            self.offsets = [offset + full * index for index in range(count - self.skipped + 1)]
            return
        rest = order.indices(sampling.length, epoch)[offset:]
        edges = list(range(0, len(rest) + 1, full))
        if (left := len(rest) % full) and not sampling.drop_last:
            if left < ranks and len(edges) > 1 and sampling.batch_size:
                # Every rank needs a sample in the last step. It borrows from the one before, or joins it.
                edges[-1:] = [len(rest) - ranks] if sampling.batch_size > 1 else []
            elif left < ranks:
                self.repeats = ranks - left
                rest += (rest * ranks)[: self.repeats]
            edges.append(len(rest))
        self._dealt = [rest[start:stop][sampling.rank :: ranks] for start, stop in pairwise(edges)]
        self.skipped = count - len(self._dealt)  # batches, as this run counts them
        self.offsets = [offset + edge for edge in edges]  # the samples seen before each batch

    def loader(self, is_in_epoch: Callable[[], bool]) -> DataLoader[Any]:
        """Returns a copy of the loader that yields these batches while `is_in_epoch()`, and then its usual ones."""
        resumed = copy.copy(self.sampling.loader)
        name = "sampler" if resumed.batch_sampler is None else "batch_sampler"
        usual = getattr(resumed, name)
        once = _Once(lambda: self._indices(usual) if is_in_epoch() else iter(usual), usual, self)
        vars(resumed).update({name: once}, _iterator=None)  # a DataLoader refuses to have these set
        return resumed

    @staticmethod
    def behind(loader: Any) -> "RestOfEpoch | None":
        """Returns the one that has made `loader`, if any has."""
        samplers = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
        return next((each.rest for each in samplers if isinstance(each, _Once)), None)

    def _indices(self, usual: Any) -> Iterator[Any]:
        sampling = self.sampling
        if self._dealt is not None:
            yield from self._dealt if sampling.batch_size else (index for [index] in self._dealt)
            return
        # The sampler itself runs the epoch again, which also leaves its generator where the unbroken run's is.
        if sampling.generator and self.order.sampler_state is not None:
            sampling.generator.set_state(self.order.sampler_state.clone())
        else:
            sampling.sampler.set_epoch(self.epoch)
        yield from islice(usual, self.skipped, None)


class _Once:
    def __init__(self, indices: Callable[[], Iterator[Any]], usual: Any, rest: RestOfEpoch) -> None:
        self._indices, self._usual, self.rest, self.sampler = indices, usual, rest, rest.sampling.sampler

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.sampler, DistributedSampler):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return self._indices()

    def __len__(self) -> int:
        return len(self._usual)
