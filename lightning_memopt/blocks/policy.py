"""Says how a block is to run, and what its wrappers have in common."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from torch import nn

from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.blocks.routing import Args, Forward, Kwargs

Gathering = Callable[[nn.Module], AbstractContextManager[None]]  # gives a block its full weights


class Peers(Protocol):
    """Are the ranks that run each block together, and so must treat it alike."""

    @property
    def process_group(self) -> Any: ...

    def highest(self, numbers: Sequence[int]) -> list[int]: ...


class EngineUse(Enum):
    NEVER = auto()
    IF_FASTER = auto()
    ALWAYS = auto()


@dataclass
class Usage:
    """Holds the bytes that recompute dropped of one block's activations, in one step."""

    total: int = 0
    largest: int = 0  # of one call, which its replay brings back at once
    kept: int = 0  # all the same, besides the inputs. Only a budget's measured step counts it

    def add(self, count: int) -> None:
        self.total, self.largest = self.total + count, max(self.largest, count)


@dataclass(frozen=True)
class BlockPolicy:
    """Comes down from the options or a budget's plan. A wrapper may pass a changed copy on to those within it."""

    recompute: str = "off"
    slices: int = 1
    engine: EngineUse = EngineUse.NEVER
    is_optional: bool = False  # recompute may happen on this rank alone, in code that was not written for it
    is_plain: bool = False  # no option applies, so the block is left as it is
    is_split: bool = False  # its parts are the blocks
    has_filled_cache: bool = False
    # These last for one step.
    in_step: bool = False
    is_measured: bool = False  # for the advice on recompute
    guard: MemoryGuard | None = None
    usage: Usage | None = None
    meter: "BlockMeter | None" = None


class BlockCall(NamedTuple):
    forward: Forward  # runs the block eagerly
    args: Args
    kwargs: Kwargs
    compiled: Forward | None = None  # takes its place on an engine

    def run(self, _: BlockPolicy | None = None) -> Any:
        return (self.compiled or self.forward)(*self.args, **self.kwargs)


Inner = Callable[[BlockCall, BlockPolicy], Any]


class BlockWrapper(Protocol):
    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy, /) -> Any:
        """Returns the block's result, which `inner` computes through the remaining wrappers."""


class BlockMeter(Protocol):
    """Chooses how each call runs, and records it, in a step that a budget measures."""

    is_replaying: bool

    def __call__(self, block: Any, inner: Inner, call: BlockCall, policy: BlockPolicy, /) -> Any: ...
