"""The memory below a device's own: files for a CPU, and pinned host memory for a GPU."""

import os
import weakref
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lightning_memopt.device.scratch_file import ScratchFile, in_pages
from lightning_memopt.errors import ConfigurationError


class Stored(Protocol):
    """Holds bytes in a tier for as long as it lives."""

    def prefetch(self) -> None:
        """Starts to bring them back, and does not wait."""

    def load(self) -> Tensor:
        """Returns them on the device."""


class Tier(Protocol):
    prefetch_takes_memory: bool

    def begin_step(self) -> None: ...

    def store(self, data: Tensor) -> Stored:
        """Takes a flat tensor of bytes, which the caller may drop at once."""

    def close(self) -> None: ...


class Files:
    """Writes to scratch files, and maps them to read.

    The kernel writes back and reads ahead meanwhile. What it caches is not the process's, and gives way when memory is
    short. Each step overwrites the last one's bytes, so a disk with enough cache sees few of them.
    """

    prefetch_takes_memory = False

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
    """Copies on a stream of its own, beside the computation."""

    prefetch_takes_memory = True

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)

    def begin_step(self) -> None:
        pass

    def store(self, data: Tensor) -> Stored:
        return _Pinned(data, self._stream)

    def close(self) -> None:
        pass


class _Pinned:
    def __init__(self, data: Tensor, stream: torch.Stream) -> None:
        self._device, self._stream = data.device, stream
        self._host = torch.empty_like(data, device="cpu", pin_memory=True)
        self._arriving: tuple[Tensor, torch.Event] | None = None
        stream.wait_stream(torch.accelerator.current_stream(data.device))
        with stream:
            self._host.copy_(data, non_blocking=True)
        data.record_stream(stream)  # or the allocator would hand out its memory during the copy

    def prefetch(self) -> None:
        if self._arriving is None:
            with self._stream:
                self._arriving = self._host.to(self._device, non_blocking=True), self._stream.record_event()

    def load(self) -> Tensor:
        self.prefetch()
        assert self._arriving
        (data, arrival), self._arriving = self._arriving, None
        computing = torch.accelerator.current_stream(self._device)
        computing.wait_event(arrival)
        data.record_stream(computing)
        return data
