"""Training loaders of each kind that users have. A sample is its number, and what augmentation has drawn for it."""

import random

import numpy as np
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.training import world

SAMPLES = 12


class Numbers(Dataset):
    def __init__(self, is_noisy, first=0, length=SAMPLES):
        self.is_noisy, self.first, self.length = is_noisy, first, length
        self.own = np.random.default_rng(7)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand() + self.own.random() if self.is_noisy else 0
        return torch.tensor([self.first + index, noise])


class Stream(IterableDataset):
    """Shuffles its share in a buffer, by the stream that dropout draws from too."""

    def __init__(self, numbers):
        self.numbers, self.place = numbers, world()

    def share(self):
        (rank, ranks), worker = self.place, get_worker_info()
        own = list(range(rank, len(self.numbers), ranks))
        edges = [0, len(own) // 3, len(own)] if worker and worker.num_workers == 2 else [0, len(own)]
        return own[edges[worker.id if worker else 0] :][: np.diff(edges)[worker.id if worker else 0]]

    def __iter__(self):
        buffer = []
        for index in self.share():
            buffer.append(index)
            if len(buffer) == 3:
                yield self.numbers[buffer.pop(torch.randint(3, ()))]
        yield from map(self.numbers.__getitem__, buffer)


class StatefulStream(Stream):
    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield torch.tensor([self.numbers.first + index, torch.rand(()) * self.numbers.is_noisy])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Cards(Sampler):
    """Shuffles one list again and again, and counts its own epochs."""

    def __init__(self):
        self.order, self.passes = list(range(SAMPLES)), 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class Buckets:
    """A batch sampler that shards by itself, and draws each batch when it is asked for it."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return SAMPLES // self.size // world()[1]

    def __iter__(self):
        return (torch.randint(SAMPLES, [self.size]).tolist() for _ in range(len(self)))


def several(mode):
    def build(numbers, size, **settings):
        short = Numbers(numbers.is_noisy, 100, SAMPLES // 3)
        loaders = [DataLoader(each, size, shuffle=True, **settings) for each in (numbers, short)]
        return CombinedLoader(loaders, mode)

    return build


def seeded():
    return torch.Generator().manual_seed(3)


# Those whose samples can be dealt out to another number of ranks.
ELASTIC = {
    "shuffled": lambda numbers, size, **rest: DataLoader(numbers, size, shuffle=True, **rest),
    "weighted": lambda numbers, size, **rest: DataLoader(
        numbers, size, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES, generator=seeded()), **rest
    ),
    "cards": lambda numbers, size, **rest: DataLoader(numbers, size, sampler=Cards(), **rest),
    "cycled": several("max_size_cycle"),
    "stateful, shuffled": lambda numbers, size, **rest: StatefulDataLoader(
        numbers, batch_size=size, shuffle=True, **rest
    ),
    "stateful, cards": lambda numbers, size, **rest: StatefulDataLoader(
        numbers, batch_size=size, sampler=Cards(), **rest
    ),
    "stateful": lambda numbers, size, **rest: StatefulDataLoader(numbers, batch_size=size, **rest),
}
LOADERS = ELASTIC | {
    "longest": several("max_size"),
    "buckets": lambda numbers, size, **rest: DataLoader(numbers, batch_sampler=Buckets(size), **rest),
    "stream": lambda numbers, size, **rest: DataLoader(Stream(numbers), size, **rest),
    "stateful stream": lambda numbers, size, **rest: StatefulDataLoader(
        StatefulStream(numbers), batch_size=size, **rest
    ),
}
