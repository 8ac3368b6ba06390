"""Decides whether one vocabulary projection defers its logits, and remembers what became of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_memopt._compat.torch import FakeTensor, version_of
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.device import HOST, Device
from lightning_memopt.errors import Notices

if TYPE_CHECKING:
    from lightning_memopt.engine.matmul import Matmul

SMALLEST_ROWS = 64
_SMALLEST_CHUNK = 1 << 19  # elements
_ACCELERATOR_CHUNK = 128 << 20  # elements, or 512 MiB in float32
_HELD_WHOLE = 4  # the logits, their log-softmax, and the gradient of each


def piece_rows(vocabulary: int, width: int, device: Device = HOST) -> int:
    """Returns the rows in a chunk of logits.

    On a CPU that is a third of the weight's size: each chunk reads the full weight, so smaller ones would be bound by
    memory bandwidth.
    """
    if device.is_asynchronous:
        return SMALLEST_ROWS * max(_ACCELERATOR_CHUNK // vocabulary // SMALLEST_ROWS, 1)
    return rounded_up(max(width // 3, _SMALLEST_CHUNK // vocabulary, 1), SMALLEST_ROWS)


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class HeadSize(NamedTuple):
    vocabulary: int
    width: int
    tokens: int  # of its largest call
    default_rows: int  # in a piece


@dataclass
class _Habits:
    """Holds what a kind of step, training or evaluation, did with the logits."""

    reductions: dict[int, dict[str, Callable[..., Any]]] = field(default_factory=dict)  # by a node's signature
    read_in_full: bool = False


class RowShard(Protocol):
    """Stands for a weight whose rows are split over ranks."""

    @property
    def rows(self) -> slice:
        """Are those that this rank holds."""

    def part(self) -> Tensor:
        """Returns them, with a gradient."""

    def joined(self, part: Tensor) -> Tensor:
        """Returns a new tensor with every rank's."""


class Head:
    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        device: Device,
        copy: Callable[[Tensor], Tensor],
        notices: Notices,
        *,
        is_vocabulary: bool,
        same_graph: bool,
        shard_of: Callable[[Tensor], RowShard | None] = lambda _: None,
    ) -> None:
        """A layer that is merely wide `is_vocabulary` only once a softmax has been taken of its output."""
        self.name, self.shape, self.is_vocabulary = name, shape, is_vocabulary
        self.device, self.copy, self.shard_of = device, copy, shard_of
        self.tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()  # those that are deferred
        self.is_predictable = True  # whether the gradient of a cross-entropy has been the only one
        self.was_called = self.applied = self.is_small = False
        self.why_full: str | None = None
        self.most_rows: int | None = None
        self.is_planned = False  # by a budget, which counts on chunks wherever they can save memory
        self.make_room: Callable[[int], object] = bool  # for so many bytes, within that budget
        self.matmul: Matmul | None = None
        self.chunks = 0  # that have been projected
        self.deferred: HeadSize | None = None  # in the latest step
        self._notices, self.needs_same_graph = notices, same_graph
        self._has_trained = self._is_reporting = False
        self._indices: dict[Any, tuple[Tensor, Tensor]] = {}
        self._habits: dict[bool, _Habits] = {}
        self._earlier = self._now = _Habits()

    def begin_step(self, *, training: bool) -> None:
        self._indices.clear()
        self.deferred = None
        self._earlier = self._habits.get(training, _Habits())
        self._now = self._habits[training] = _Habits(read_in_full=self._earlier.read_in_full)
        self._has_trained |= training
        self._is_reporting = training or not self._has_trained
        if self._is_reporting:
            self.was_called, self.applied, self.why_full = False, False, None

    def defers(self, rows: int, weight: Tensor) -> bool:
        """Returns whether the logits of a call are to be deferred."""
        self.is_small = rows <= self._most_whole_rows(weight)
        if is_within_checkpoint():  # its replay comes after the step, and must save the same tensors
            self.on_read("the head runs under `torch.utils.checkpoint`", quietly=self.is_small)
            return False
        if self.is_small:
            self.on_read("they fit in one piece", quietly=True)
        # The ranks that split a weight must decide alike, whichever of them has read the logits.
        if self.is_small or (self._earlier.read_in_full and not (self.is_vocabulary or self.shard_of(weight))):
            return False
        if self.deferred is None or rows > self.deferred.tokens:
            vocabulary, width = weight.shape
            self.deferred = HeadSize(vocabulary, width, rows, piece_rows(vocabulary, width, self.device))
        return True

    def on_call(self) -> None:
        self.was_called |= self._is_reporting

    def chunk_rows(self, shape: Sequence[int]) -> int:
        default = piece_rows(shape[0], shape[1], self.device)
        return min(default, self.most_rows or default)

    def _most_whole_rows(self, weight: Tensor) -> int:
        """Under a budget whole logits take no more than a chunk and the copy of the weight, as a larger batch does."""
        vocabulary, width = weight.shape
        on_host, chunk = piece_rows(vocabulary, width), self.chunk_rows(weight.shape)
        if not self.is_planned:
            return max(on_host, chunk)
        copy_takes_memory = self.copy is Tensor.clone and not torch.is_autocast_enabled(weight.device.type)
        return min(on_host, chunk, (chunk + width * copy_takes_memory) // _HELD_WHOLE)

    def on_host(self, index: Tensor, *, is_repeat: bool) -> Tensor:
        """The host must wait to read a GPU's index. It does so once, and the backward pass `is_repeat`."""
        if not self.device.is_asynchronous or isinstance(index, FakeTensor) or index.is_inference():
            return index.cpu()
        key = index.data_ptr(), index.shape, index.stride(), index.dtype, version_of(index)
        if not (is_repeat and key in self._indices):
            self._indices[key] = index, index.cpu()  # the first keeps its address from being used again
        return self._indices[key][1]

    def expect(self, signature: int, label: str, function: Callable[..., Any]) -> None:
        """Notes a reduction, such as an accuracy's `argmax`, so that the next step's loss computes it on the way."""
        self._now.reductions.setdefault(signature, {})[label] = function

    def expected(self, signature: int) -> dict[str, Callable[..., Any]]:
        return self._earlier.reductions.get(signature, {})

    def on_chunked(self) -> None:
        self.applied |= self._is_reporting and self.is_vocabulary

    def on_read(self, reason: str, *, quietly: bool = False) -> None:
        """Is called when the logits or their gradient were computed in full."""
        self._now.read_in_full |= not quietly
        if not self._is_reporting:
            return
        self.why_full = self.why_full or reason
        if self._has_trained and self.is_vocabulary and not quietly:
            self._notices.say(
                ("logits", self.name),
                f"The logits of {self.name} were computed whole, as {reason}. `chunked_loss` saves their memory only "
                "if each use treats the tokens one by one and ends in something small. Set chunked_loss=False if the "
                "step needs them.",
            )
