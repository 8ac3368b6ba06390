"""Batches of conversations: packing, padding, and counting what the next batches hold."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memopt.recipes.pairs import IGNORED

Example = dict[str, Any]  # with `tokens` and `labels`
Batch = dict[str, Any]

_WINDOW = 1000  # examples that are packed among themselves
_MULTIPLE = 16  # of a batch's length, since each new shape may cost a plan


class Packs(Dataset[list[Example]]):
    """Groups examples into rows of at most `length` tokens, by best fit decreasing. None is split."""

    def __init__(self, examples: Any, length: int) -> None:
        self._examples = examples
        self._packs: list[list[int]] = []
        for number, window in enumerate(examples.select_columns("length").iter(_WINDOW)):
            rooms: list[tuple[int, int]] = []  # the tokens that a pack can still take, and its index
            for index, size in sorted(enumerate(window["length"], number * _WINDOW), key=lambda item: -item[1]):
                if (fitting := bisect_left(rooms, (size, 0))) == len(rooms):
                    rooms.append((length, len(self._packs)))
                    self._packs.append([])
                room, pack = rooms.pop(fitting)
                self._packs[pack].append(index)
                insort(rooms, (room - size, pack))

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> list[Example]:
        return [self._examples[member] for member in self._packs[index]]


def padded(rows: Sequence[Sequence[Example]], longest: int, *, is_packed: bool = False) -> Batch:
    """Lays each row's examples end to end. `targets` has the token that follows each position, if that is learned.

    Padding comes last, where causal attention hides it without a mask. In a packed row the positions start again with
    each example, from which `transformers` makes the mask that keeps them apart.
    """
    needed = max(sum(len(example["tokens"]) for example in row) for row in rows)
    shape = len(rows), longest if is_packed else min(needed + -needed % _MULTIPLE, longest)
    tokens, targets = torch.zeros(shape, dtype=torch.int64), torch.full(shape, IGNORED)
    positions = torch.arange(shape[1]).repeat(len(rows), 1)
    for index, row in enumerate(rows):
        start = 0
        for example in row:
            end = start + len(example["tokens"])
            tokens[index, start:end] = torch.tensor(example["tokens"])
            targets[index, start : end - 1] = torch.tensor(example["labels"][1:])
            positions[index, start:] = torch.arange(shape[1] - start)
            start = end
    return {"input_ids": tokens, "targets": targets} | ({"position_ids": positions} if is_packed else {})


class LookingAhead(DataLoader[Any]):
    """Gives each batch `counts`: its own `count` and those of the batches after it, as many in all as `reach()`."""

    def __init__(self, *args: Any, reach: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reach = reach

    def __iter__(self) -> Any:
        return self._with_counts(super().__iter__())

    def _with_counts(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        waiting: deque[Batch] = deque()
        while True:
            waiting.extend(islice(batches, max(0, self.reach() - len(waiting))))
            if not waiting:
                return
            counts = [batch["count"] for batch in waiting]
            yield waiting.popleft() | {"counts": counts}
