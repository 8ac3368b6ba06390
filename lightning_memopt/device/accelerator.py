"""A GPU, whose memory is what PyTorch's allocator has handed out. Only CUDA's are tested."""

import functools
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.device.base import Device
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.tiers import PinnedMemory, Tier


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
        return torch.accelerator.max_memory_allocated(self._index)

    def reset_peak(self) -> bool:
        if self.peak():  # else the allocator may not have started, and would raise
            torch.accelerator.reset_peak_memory_stats(self._index)
        return True

    def uncounted(self) -> int:
        """Returns what lies outside PyTorch's allocator: contexts, libraries, ONNX Runtime and other processes."""
        free, total = self._module.mem_get_info(self._index)
        return total - free - torch.accelerator.memory_reserved(self._index)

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
