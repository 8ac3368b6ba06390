"""The memory below a device's own: files for a CPU, and pinned host memory for a GPU."""

import math
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lightning_memopt._compat.torch import empty_host_cache
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.device.pinning import pin, pinned_size
from lightning_memopt.device.scratch_file import ScratchFile, in_pages
from lightning_memopt.errors import ConfigurationError

_IN_FLIGHT = 4 * MIB  # on the way to the host, unless one tensor is larger


class Stored(Protocol):
    """Holds bytes in a tier for as long as it lives."""

    def prefetch(self) -> None:
        """Starts to bring them back, and does not wait."""

    def load(self) -> Tensor:
        """Returns them on the device."""


class Tier(Protocol):
    prefetch_takes_memory: bool
    in_flight: int  # bytes that were stored, and still take the device's memory

    def begin_step(self) -> None: ...

    def store(self, data: Tensor) -> Stored:
        """Takes a flat tensor of bytes, which the caller may drop at once. Raises `OSError` if it is full."""

    def flush(self) -> None:
        """Frees what is in flight, which the computation then waits for. The host does not."""

    def trim(self) -> None:
        """Gives back the memory that is kept for later steps. That is slow, and so is taking it again."""

    def close(self) -> None: ...


class Files:
    """Writes to scratch files, and maps them to read.

    The kernel writes back and reads ahead meanwhile. What it caches is not the process's, and gives way when memory is
    short. Each step overwrites the last one's bytes, so a disk with enough cache sees few of them.
    """

    prefetch_takes_memory, in_flight = False, 0

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._files = [_StepFile(folder)]
        except OSError as error:
            raise ConfigurationError(f"`offload_path` must be a folder that can be written: {error}") from error

    def begin_step(self) -> None:
        """A graph that the user keeps may still need its part of a file, and another file then takes over."""
        self._files.sort(key=lambda file: bool(file.regions))
        if self._files[0].regions:
            self._files.insert(0, _StepFile(self._folder))

    def store(self, data: Tensor) -> Stored:
        return self._files[0].append(data)

    def flush(self) -> None:
        pass

    def trim(self) -> None:
        pass

    def close(self) -> None:
        self._files.clear()


class _StepFile(ScratchFile):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.regions: weakref.WeakSet[_Region] = weakref.WeakSet()
        self._end = 0

    def append(self, data: Tensor) -> "_Region":
        self.write(start := self._end if self.regions else 0, data)
        self._end = start + in_pages(len(data))
        self.regions.add(region := _Region(self, start, len(data)))
        return region


class _Region:
    def __init__(self, file: _StepFile, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def prefetch(self) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.descriptor, self._start, self._size, os.POSIX_FADV_WILLNEED)

    def load(self) -> Tensor:
        mapping = self._file.map(self._start, self._size, is_shared=False)
        mapping.owner = self  # so it is not overwritten while it is mapped
        return torch.frombuffer(mapping, dtype=torch.uint8)


class PinnedMemory:
    """Copies on a stream of its own, beside the computation.

    All of the device's memory is the computing stream's, and is held until that stream has waited for its copy. So it
    counts as in use for as long as it is. The host's blocks are reused here, in the order of the one copying stream:
    the allocator would pin more of them whenever the host runs ahead of the device.
    """

    prefetch_takes_memory = True

    def __init__(self, device: torch.device, limit: float = math.inf) -> None:
        self.limit = limit
        self.used = 0  # bytes that are pinned, with the blocks that wait to be reused
        self.in_flight = 0
        self._device, self._stream = device, torch.Stream(device)
        self._main = torch.accelerator.current_stream(device)
        self._idle: dict[int, list[Tensor]] = defaultdict(list)
        self._leaving: deque[Callable[[], Tensor]] = deque()

    def begin_step(self) -> None:
        self.flush()

    def store(self, data: Tensor) -> Stored:
        block = self._block(pinned_size(len(data)))
        stored = _Pinned(self, block[: len(data)])
        weakref.finalize(stored, self._idle[len(block)].append, block)
        self._hold_at_most(_IN_FLIGHT - len(data))
        self._leaving.append(self._copy(stored.host, data, held=data))
        self.in_flight += len(data)
        return stored

    def fetch(self, host: Tensor) -> Callable[[], Tensor]:
        target = torch.empty_like(host, device=self._device)
        return self._copy(target, host, held=target)

    def flush(self) -> None:
        self._hold_at_most(0)

    def trim(self) -> None:
        self.flush()
        if any(self._idle.values()):
            self._stream.synchronize()  # the allocator keeps a block whose copy is pending
            for count, blocks in self._idle.items():
                self.used -= count * len(blocks)
                blocks.clear()
            empty_host_cache()

    def close(self) -> None:
        self.trim()

    def _block(self, count: int) -> Tensor:
        if self._idle[count]:
            return self._idle[count].pop()
        if self.used + count > self.limit:
            self.trim()
        if self.used + count > self.limit:
            raise OSError(f"they would pin more than the {size(self.limit)} of host memory that they may take")
        block = pin(count)
        self.used += count
        return block

    def _hold_at_most(self, count: int) -> None:
        while self._leaving and self.in_flight > count:
            self.in_flight -= len(self._leaving.popleft()())

    def _copy(self, target: Tensor, source: Tensor, *, held: Tensor) -> Callable[[], Tensor]:
        """Starts it. Returns a function that makes the computation wait for it, and hands over `held`."""
        computing = torch.accelerator.current_stream(self._device)
        self._stream.wait_stream(computing)
        with self._stream:
            target.copy_(source, non_blocking=True)
        done, streams = self._stream.record_event(), {self._main, computing}

        def finish() -> Tensor:
            for stream in streams | {torch.accelerator.current_stream(held.device)}:  # a model may have several
                stream.wait_event(done)
            return held

        return finish


class _Pinned:
    def __init__(self, tier: PinnedMemory, host: Tensor) -> None:
        self._tier, self.host = tier, host
        self._arriving: Callable[[], Tensor | None] | None = None

    def prefetch(self) -> None:
        # One that is never loaded must also end before its target is freed.
        self._arriving = self._arriving or weakref.finalize(self, self._tier.fetch(self.host))

    def load(self) -> Tensor:
        self._tier.flush()
        self.prefetch()
        assert self._arriving
        data, self._arriving = self._arriving(), None
        assert data is not None
        return data
