"""Reproduces the order of an epoch's samples, and deals the rest of an interrupted epoch to any number of ranks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_memopt._compat.lightning import wrapped_sampler
from lightning_memopt.trainer.data.state import LoaderState, States, torch_state


@dataclass(frozen=True)
class Order:
    """Says how an epoch was shuffled over all ranks.

    That is by a `RandomSampler`; or by a `DistributedSampler` with `seed`, over the dataset or a custom sampler's list.
    """

    seed: int
    shuffle: bool
    sampler_state: Tensor | None = None  # of the generator that a RandomSampler drew from, just before it did
    generator_state: Tensor | None = None  # of that generator when saving, unless it is PyTorch's default one
    custom: str | None = None  # the sampler's class
    starts: Sequence[States] = ()  # before its `iter`, and before its first index

    @classmethod
    def of(cls, position: Mapping[str, Any]) -> "Order":
        return cls(**{field.name: position[field.name] for field in fields(cls) if field.name in position})


class Sampling:
    """Describes a loader whose samples can be dealt out anew, in the same terms whichever sampler it has."""

    def __init__(self, loader: DataLoader[Any], ranks: int, rank: int) -> None:
        self.loader, self.ranks, self.rank = loader, ranks, rank
        self.sampler = sampler = sampler_of(loader)
        self.is_distributed = type(sampler) is DistributedSampler or wrapped_sampler(sampler) is not None
        is_permutation = type(sampler) is RandomSampler and not sampler.replacement
        self.is_random = is_permutation and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
        is_plain = self.is_random or type(sampler) is SequentialSampler
        self.custom: Any = wrapped_sampler(sampler) if self.is_distributed else None if is_plain else sampler
        self.batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        self.global_batch_size = (self.batch_size or 1) * ranks

    @classmethod
    def of(cls, loader: Any, ranks: int, rank: int) -> "Sampling | None":
        if not is_map_style(loader) or not has_usual_batches(loader):
            return None
        sampling = cls(loader, ranks, rank)
        if (sampling.sampler.num_replicas if sampling.is_distributed else 1) != ranks:
            return None
        # The state of such a loader must hold no more than its order, and a count.
        has_more = any(hasattr(each, "state_dict") for each in (loader.dataset, sampling.sampler, sampling.custom))
        return None if hasattr(loader, "state_dict") and has_more else sampling

    @property
    def seed(self) -> int:
        """Is that of the sampler that Lightning would inject, if there is none."""
        return self.sampler.seed if self.is_distributed else int(os.environ.get("PL_GLOBAL_SEED", 0))

    def order(self, starts: Mapping[str, States], state: LoaderState) -> Order:
        seed, shuffle = self.seed, self.sampler.shuffle if self.is_distributed else self.is_random
        if self.custom is not None:
            events = ["sampler"] if self.is_distributed else ["sampler", "first index"]
            if type(self.loader.batch_sampler) is BatchSampler and not hasattr(self.loader, "state_dict"):
                events = ["first index"]  # only then does it turn to its sampler
            begun = [starts[event] for event in events if event in starts]
            return Order(seed, shuffle, custom=type(self.custom).__name__, starts=begun)
        own = getattr(self.sampler, "generator", None)
        if self.is_random and (began_from := starts.get("first index", {}).get(state.name_of(own))):
            return Order(seed, True, torch_state(began_from), own and own.get_state())
        return Order(seed, shuffle)

    def adopt(self, order: Order) -> None:
        """Makes the epochs to come those of the run that saved `order`, as far as the samplers are alike."""
        if self.is_distributed:
            self.sampler.seed = order.seed
        elif self.is_random and self.sampler.generator and order.generator_state is not None:
            self.sampler.generator.set_state(order.generator_state.clone())

    def can_list(self, order: Order) -> bool:
        return order.custom is None or order.custom == type(self.custom).__name__

    def indices(self, order: Order, epoch: int, state: LoaderState) -> list[Any]:
        """Moves the global random streams."""
        samples: Any = range(len(self.loader.dataset))  # type: ignore[arg-type]
        if order.sampler_state is not None:
            generator = torch.default_generator if order.generator_state is None else torch.Generator()
            generator.set_state(order.sampler_state.clone())
            return list(RandomSampler(samples, generator=None if order.generator_state is None else generator))
        if order.custom:
            for start in order.starts[:1]:
                state.restore(start, is_complete=True)
            listing = iter(self.custom)
            for start in order.starts[1:]:
                state.restore(start, is_complete=True)
            samples = list(listing)
        return list(map(samples.__getitem__, DistributedSampler(samples, 1, 0, order.shuffle, order.seed + epoch)))


class RestOfEpoch:
    """Holds this rank's batches of the samples from `offset` on.

    Each comes once, unless they are `padded` as a `DistributedSampler` pads them.
    """

    def __init__(self, sampling: Sampling, order: Order, indices: list[Any], offset: int, *, padded: bool) -> None:
        self.order, self.repeats = order, 0
        full, ranks = sampling.global_batch_size, sampling.ranks
        if padded and sampling.is_distributed:
            indices = (indices * 2)[: sampling.sampler.total_size]
        rest = indices[offset:]
        edges = list(range(0, len(rest) + 1, full))
        if (left := len(rest) % full) and not getattr(sampling.loader.batch_sampler, "drop_last", False):
            if left < ranks and len(edges) > 1 and sampling.batch_size:
                # Every rank needs a sample in the last step. It borrows from the one before, or joins it.
                edges[-1:] = [len(rest) - ranks] if sampling.batch_size > 1 else []
            elif left < ranks:
                self.repeats = ranks - left
                rest += (rest * ranks)[: self.repeats]
            edges.append(len(rest))
        dealt = [rest[start:stop][sampling.rank :: ranks] for start, stop in pairwise(edges)]
        self.batches = dealt if sampling.batch_size else [index for [index] in dealt]
        self.skipped = len(sampling.loader) - len(dealt)  # batches, as this run counts them
        self.offsets = [offset + edge for edge in edges]  # the samples seen before each batch


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def has_usual_batches(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    kind = type(loader.batch_sampler)
    return kind in (BatchSampler, type(None)) or kind.__module__.startswith("torchdata.")
