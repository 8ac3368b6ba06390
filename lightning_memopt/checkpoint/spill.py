"""Room for whole tensors that should not all be in memory."""

import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_memopt._native import page_out, return_freed_memory
from lightning_memopt.checkpoint.tensors import raw_bytes
from lightning_memopt.errors import CheckpointError

_SMALL = 1 << 16  # not worth a mapping, of which a process may have only so many
_mapped: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()  # by address


class Spill:
    """Copies tensors to host memory until `memory_bytes` are used, and from then on to files in `folder`.

    Each file is mapped and removed at once, so its disk space goes with the tensor, even if the process is killed.
    """

    def __init__(self, folder: Path, memory_bytes: int) -> None:
        self._folder = folder
        self._room = memory_bytes

    def keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if tensor.nbytes <= max(self._room, _SMALL):
            self._room -= tensor.nbytes
            return tensor.to("cpu", copy=True)
        return_freed_memory()  # of the tensors before this one
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".memopt-") as file:
                file.write(raw_bytes(tensor))
                file.flush()
                mapped = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        except OSError as error:
            raise CheckpointError(f"Gathered tensors cannot be written to {self._folder}: {error}") from error
        _mapped[mapped.data_ptr()] = mapped.untyped_storage()
        return mapped


def release(data: Any) -> None:
    """Takes a buffer that has been read. If it is a spilled tensor's, its pages stop counting as the process's."""
    if len(data) > _SMALL and (address := np.frombuffer(data, np.uint8).ctypes.data) in _mapped:
        page_out(address, len(data))
