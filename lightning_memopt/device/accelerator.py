"""A GPU. `in_use` and `peak` are what PyTorch's allocator has handed out. Only CUDA's are tested."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.device.base import Device
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.tiers import PinnedMemory, Tier

_taken_peaks: dict[int, int] = {}  # by device


class Accelerator(Device):
    is_host = False
    is_asynchronous = uses_atomics = True
    update_chunk_bytes = 64 * MIB

    @staticmethod
    def count() -> int:
        """Returns how many GPUs this process sees, without starting one."""
        return torch.cuda.device_count()

    @classmethod
    def started(cls) -> "Accelerator | None":
        """Returns the current one, if this process has used any."""
        if not torch.cuda.is_initialized():
            return None
        return cls(torch.device("cuda", torch.accelerator.current_device_index()))

    @functools.cached_property
    def _module(self) -> Any:
        """Has what `torch.accelerator` lacks in PyTorch 2.10."""
        return torch.get_device_module(self.torch_device)

    @property
    def _index(self) -> int:
        index = self.torch_device.index
        return torch.accelerator.current_device_index() if index is None else index

    def name(self) -> str:
        return self._module.get_device_name(self._index)

    def capacity(self) -> int:
        return self._module.get_device_properties(self._index).total_memory

    def in_use(self) -> int:
        return torch.accelerator.memory_allocated(self._index)

    def free(self) -> int:
        return self.capacity() - self.uncounted() - self.in_use()

    def peak(self) -> int:
        return max(torch.accelerator.max_memory_allocated(self._index), _taken_peaks.get(self._index, 0))

    def reset_peak(self) -> bool:
        self.take_peaks()
        del _taken_peaks[self._index]
        return True

    def take_peaks(self) -> tuple[int, int]:
        """Returns the most that was allocated and reserved since the last call, which `peak` goes on to remember."""
        peaks = torch.accelerator.max_memory_allocated(self._index), self.reserved_peak()
        _taken_peaks[self._index] = max(_taken_peaks.get(self._index, 0), peaks[0])
        if any(peaks):  # else the allocator may not have started, and would raise
            torch.accelerator.reset_peak_memory_stats(self._index)
        return peaks

    def reserved(self) -> int:
        return torch.accelerator.memory_reserved(self._index)

    def reserved_peak(self) -> int:
        return torch.accelerator.max_memory_reserved(self._index)

    def empty_cache(self) -> None:
        self._module.empty_cache()

    def allocator_limit(self) -> int:
        """Returns the most that the allocator may reserve."""
        return int(self._module.get_per_process_memory_fraction(self._index) * self.capacity())

    @contextmanager
    def limited_to(self, count: int) -> Iterator[None]:
        """Within this context the allocator gives its cache back rather than reserve more, and fails if it must."""
        fraction = self._module.get_per_process_memory_fraction(self._index)
        self._module.set_per_process_memory_fraction(min(max(count, 0) / self.capacity(), fraction), self._index)
        try:
            yield
        finally:
            self._module.set_per_process_memory_fraction(fraction, self._index)

    def uncounted(self) -> int:
        """Returns what lies outside PyTorch's allocator: contexts, libraries, ONNX Runtime and other processes."""
        free, total = self._module.mem_get_info(self._index)
        return total - free - self.reserved()

    def tier_below(self, folder: Path | None) -> Tier:
        return PinnedMemory(self.torch_device)

    def has_bfloat16(self, *, natively: bool) -> bool:
        return self._module.is_bf16_supported(including_emulation=not natively)

    def make_current(self) -> None:
        torch.accelerator.set_device_index(self._index)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self._index)

    def stream_handle(self) -> int:
        """Returns the current stream, for another library to run on."""
        return self._module.current_stream(self._index).cuda_stream

    @property
    def generator(self) -> torch.Generator:
        self._module.init()
        return self._module.default_generators[self._index]
