"""Warnings that a run gives once."""

import warnings
from collections.abc import Hashable, Iterable

import torch.distributed as dist

from lightning_memopt.errors import MemOptWarning


class Notices:
    """Says each thing once, on rank 0."""

    def __init__(self) -> None:
        self._said: set[Hashable] = set()

    def say(self, topic: Hashable, message: str) -> None:
        if topic in self._said:
            return
        self._said.add(topic)
        if not dist.is_initialized() or dist.get_rank() == 0:
            warnings.warn(message, MemOptWarning, stacklevel=2)


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def first_line(error: BaseException) -> str:
    """Of its message, which may be empty."""
    return "".join(str(error).strip().splitlines()[:1])


def summary(error: BaseException) -> str:
    """Returns an error's class and the start of its message."""
    return f"{type(error).__name__}: {first_line(error)[:200]}".removesuffix(": ")
