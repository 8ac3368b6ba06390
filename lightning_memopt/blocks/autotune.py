"""Chooses for `engine="auto"`: a block runs eagerly until ONNX Runtime has proved faster, and worth compiling for."""

import hashlib
import json
import math
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import HOST
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.capture import Engine, Variant

if TYPE_CHECKING:
    from lightning_memopt.engine.matmul import Matmul
    from lightning_memopt.engine.onnx_backend import OnnxRuntimeBackend

COMPILE_SECONDS = 5.0  # for one kind of block, until it has been measured
LEAST_SECONDS = 0.003  # of a forward pass. A compiled call has a fixed cost, which a shorter one cannot win back
_FIRST_REVIEW = 2  # the steps before it are slowed by warming up
_LIKELY_SPEEDUP = {"off": 1.15, "selective": 1.3, "layer": 1.3}
_LEAST_SPEEDUP = 1.04  # a timing leaves out some of the wrappers' work
LEAST_PRODUCT_SPEEDUP = 1.2  # of a forward product. A weight's gradient gains less
SMALLEST_MATRIX = 1 << 14  # elements. A model with no larger weight is spared their timing
_NOISE = 0.15  # a closer verdict on the products is not remembered
_PASSES = 3  # a block's share of a step, in forward passes
_BEING_TIMED, _REFUSED = "it is being timed on both engines", "ONNX Runtime cannot take it"


class Timing(NamedTuple):
    speedup: float  # of a forward and backward pass. It is 0 if the runtime cannot take the block
    compile_seconds: float


@dataclass
class Candidate:
    """Holds what is known of one block on this rank."""

    key: str = ""  # blocks that have the same are compiled and timed once
    mode: str = "off"
    is_convolutional: bool = False
    sizes: Any = None  # of its arguments beyond the batch, until they first change
    seconds: float = float("inf")  # of its eager forward passes, in the fastest step so far
    seconds_now: float = 0.0
    timing: Timing | None = None
    is_due: bool = False  # its next call is to be timed on both engines
    is_on_engine: bool = False
    why_not: str = "the run is too short to repay a compilation"

    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds_now += time.perf_counter() - start


class Autotuner:
    """Every rank must call `begin_step`. They decide from the same figures, so all run a block on the same engine."""

    def __init__(self, cache: GraphCache, engine: Engine, gather: Callable[[Any], list[Any]]) -> None:
        backend = cast("OnnxRuntimeBackend", engine.backend)
        self.matmul: Matmul | None = None  # is set if the runtime multiplies faster than PyTorch
        self.candidates: dict[str, Candidate] = defaultdict(Candidate)
        self._cache, self._backend, self._gather = cache, backend, gather
        self._machine = [_processor(), backend.build, torch.__version__]
        self._steps, self._next_review = 0, _FIRST_REVIEW

    def begin_step(self, model: nn.Module, steps_left: int | None) -> bool:
        """Returns whether blocks have just been timed. A run of unknown length is taken to last as long again."""
        if not self._steps:
            self._time_matmul(model)
        were_timed = any(each.why_not == _BEING_TIMED for each in self.candidates.values())
        for each in self.candidates.values():
            each.seconds, each.seconds_now = min(each.seconds, each.seconds_now or each.seconds), 0.0
        if self._steps == self._next_review:
            is_timing = self._review(self._steps if steps_left is None else steps_left)
            self._next_review = self._steps + 1 if is_timing else 2 * self._steps
        self._steps += 1
        return were_timed

    def variant(self, name: str, block: nn.Module, arguments: Any, mode: str) -> Variant:
        """Takes note of a call, and returns how it would be compiled."""
        candidate = self.candidates[name]
        if not candidate.key:
            candidate.key, candidate.mode = self._key(block, arguments, mode), mode
            candidate.is_convolutional, candidate.sizes = _is_convolutional(block), _sizes(arguments)
            candidate.timing = self._remembered(candidate.key)
        elif candidate.sizes and candidate.sizes != _sizes(arguments):
            candidate.sizes = None
        return Variant(mode, is_static=bool(candidate.sizes))

    def record(self, name: str, timing: Timing) -> None:
        candidate = self.candidates[name]
        candidate.timing, candidate.is_due = timing, False
        if timing.speedup:  # else the cause may lie in code that the key does not cover
            self._cache.put(candidate.key, json.dumps(timing).encode())

    def _time_matmul(self, model: nn.Module) -> None:
        """Sets `matmul`, unless they are slower on some rank."""
        is_open = (
            largest_matrix(model) >= SMALLEST_MATRIX
            and not torch.are_deterministic_algorithms_enabled()
            and HOST.address_limit() == math.inf  # the runtime's threads would count against it
        )
        if all(self._gather(is_open and self._multiplies_faster())):
            self.matmul = self._backend.matmul

    def _multiplies_faster(self) -> bool:
        key = hashlib.sha256(repr([self._machine, torch.get_num_threads()]).encode()).hexdigest()
        if not (timing := self._remembered(key)):
            timing = Timing(self._backend.matmul.speedup(), 0)
            if abs(timing.speedup - LEAST_PRODUCT_SPEEDUP) > _NOISE:
                self._cache.put(key, json.dumps(timing).encode())
        return timing.speedup >= LEAST_PRODUCT_SPEEDUP

    def _review(self, steps_left: int) -> bool:
        """Returns whether some block is now to be timed."""
        everyone = self._gather((dict(self.candidates), steps_left, torch.are_deterministic_algorithms_enabled()))
        ranks, steps_left = [each[0] for each in everyone], min(each[1] for each in everyone)
        kinds: dict[str, list[str]] = defaultdict(list)
        for name, candidate in ranks[0].items():
            if candidate.key and not candidate.is_on_engine and all(name in others for others in ranks):
                kinds[candidate.key].append(name)
        is_timing = False
        for names in kinds.values():
            seconds = _PASSES * steps_left * sum(min(rank[name].seconds for rank in ranks) for name in names)
            timings = [rank[names[0]].timing for rank in ranks]
            timing = min(timings) if all(timings) else None
            is_compiled = self.candidates[names[0]].why_not == _BEING_TIMED
            speedup, cost = timing or (_LIKELY_SPEEDUP[ranks[0][names[0]].mode], COMPILE_SECONDS)
            if any(each[2] for each in everyone):
                self._set(names, "a deterministic run takes no timings")
            elif speedup < _LEAST_SPEEDUP:
                self._set(names, f"ONNX Runtime runs it at {speedup:.2f}x the speed" if speedup else _REFUSED)
            elif ranks[0][names[0]].is_convolutional:
                self._set(names, "the runtime has no gradients for its convolutions")
            elif not timing and min(rank[names[0]].seconds for rank in ranks) < LEAST_SECONDS:
                self._set(names, "it is too small to gain from compiling")
            elif timing and (is_compiled or seconds * (1 - 1 / speedup) > cost):
                self._set(names, "")
            elif not timing and seconds * (1 - 1 / speedup) > cost and not is_compiled:
                self._set(names, _BEING_TIMED)
                self.candidates[names[0]].is_due = is_timing = True
            else:
                self._set(names, Candidate.why_not)
        return is_timing

    def _set(self, names: list[str], why_not: str) -> None:
        for candidate in map(self.candidates.__getitem__, names):
            candidate.why_not, candidate.is_on_engine, candidate.is_due = why_not, not why_not, False

    def _key(self, block: nn.Module, arguments: Any, mode: str) -> str:
        """Batches within a factor of two of each other mostly share a key."""
        inputs = [(each.ndim, each.numel().bit_length(), str(each.dtype)) for each in tensors_in(arguments)]
        weights = [(each.shape, str(each.dtype), each.requires_grad) for each in block.parameters()]
        settings = [mode, block.training, torch.get_num_threads(), torch.is_autocast_enabled("cpu")]
        return hashlib.sha256(repr([self._machine, block, weights, inputs, settings]).encode()).hexdigest()

    def _remembered(self, key: str) -> Timing | None:
        return Timing(*json.loads(entry)) if (entry := self._cache.get(key)) else None


def largest_matrix(module: nn.Module) -> int:
    return max((weight.numel() for weight in module.parameters() if weight.ndim == 2), default=0)


def _is_convolutional(block: nn.Module) -> bool:
    """Returns whether most of its weights are kernels. Such blocks have been slower on the runtime wherever timed."""
    weights = list(block.parameters())
    return 2 * sum(each.numel() for each in weights if each.ndim > 2) > sum(each.numel() for each in weights)


def _sizes(value: Any) -> Any:
    """Returns what a static graph would be compiled for."""
    if isinstance(value, tuple | list | dict):
        return [_sizes(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value.shape[1:] if isinstance(value, torch.Tensor) else value if isinstance(value, int) else None


def _processor() -> str:
    """A virtual machine may give many processors one name, but not the same features."""
    if not (described := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    first = described.read_text().partition("\n\n")[0].splitlines()
    return "\n".join(line for line in first if line.startswith(("model", "flags", "Features", "CPU part")))
