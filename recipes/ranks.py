"""Work that may fail on some ranks only."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_memopt import MemOptError

T = TypeVar("T")


def together(work: Callable[[], T]) -> list[T]:
    """Every rank's result. An error of any rank is raised on all, so that none is left waiting."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [work()]
    outcome: T | MemOptError
    try:
        outcome = work()
    except MemOptError as error:
        outcome = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for rank, each in enumerate(outcomes):
        if isinstance(each, MemOptError):
            if rank:
                each.add_note(f"Raised on rank {rank}.")
            raise each
    return outcomes
