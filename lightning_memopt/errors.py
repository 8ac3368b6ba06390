"""What the package raises and warns with, and the wording that its messages share."""

import pickle
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager


class MemOptError(Exception):
    """The root of every error that this package raises."""


class ConfigurationError(MemOptError, ValueError):
    """An option is wrong, or conflicts with another option, the Trainer or the model."""


class EngineError(MemOptError, RuntimeError):
    """The engine cannot run what it was asked to run."""


class RecomputeError(MemOptError, RuntimeError):
    """A block cannot be recomputed, as its second run would not repeat its first."""


class CheckpointError(MemOptError, RuntimeError):
    """A checkpoint cannot be written, or does not fit the run that resumes from it."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint does not hold what was written to it."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is nothing at a checkpoint's path."""


class StorageError(CheckpointError):
    """The disk or the store has failed, which says nothing about the checkpoint."""


class UnknownCheckpointError(CheckpointError):
    """A checkpoint may well be whole, but its files do not show what they mean."""


class UntrustedCheckpointError(CheckpointError, pickle.UnpicklingError):
    """A checkpoint holds objects that only unpickling would restore, and the user has not said to trust it."""


class DependencyError(MemOptError, ImportError):
    """A feature needs a package that is not installed, or a private API that the installed release does not have."""


class PlanningError(MemOptError, RuntimeError):
    """No plan fits `memory_budget`, or `memopt plan` cannot trace the step."""


class OverBudgetError(PlanningError):
    """A batch does not fit. Lightning's Tuner tells that by the allocator's words in `args`, and backs off."""

    _FOR_THE_TUNER = " [DefaultCPUAllocator: can't allocate memory]"

    def __init__(self, message: str) -> None:
        super().__init__(message.removesuffix(self._FOR_THE_TUNER) + self._FOR_THE_TUNER)

    def __str__(self) -> str:
        return self.args[0].removesuffix(self._FOR_THE_TUNER)


class RankError(MemOptError, RuntimeError):
    """Another rank failed, or did not take part in something that needs every rank."""


class MemOptWarning(UserWarning):
    """A fallback, a difference from `ddp`, or advice."""


class Notices:
    """Says each thing once, and during a run once for all its ranks. At other times only rank 0 speaks."""

    def __init__(self) -> None:
        self._said: set[Hashable] = set()

    def say(self, topic: Hashable, message: str) -> None:
        if topic in self._said:
            return
        self._said.add(topic)
        import torch.distributed as dist  # `memopt --help` does without PyTorch

        if _routes:
            _routes[-1](repr(topic), message)
        elif not dist.is_initialized() or dist.get_rank() == 0:
            warnings.warn(message, MemOptWarning, stacklevel=2)


_routes: list[Callable[[str, str], None]] = []


@contextmanager
def routing_notices(route: Callable[[str, str], None]) -> Iterator[None]:
    """Within this context `route(topic, message)` decides where and when this process's notices are shown."""
    _routes.append(route)
    try:
        yield
    finally:
        _routes.remove(route)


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
