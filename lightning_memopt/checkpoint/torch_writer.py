"""Writes a `torch.save` file whose tensors are read a chunk at a time. `torch.save` needs them all in memory."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

import torch

from lightning_memopt._compat.torch import rebuild_tensor
from lightning_memopt.checkpoint.streaming import stream
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor

_ALIGNMENT = 64  # lets `torch.load(mmap=True)` use the data in place
_ZIP64_FIELD = 20


@dataclass(frozen=True)
class _Storage:
    key: str
    nbytes: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.storages: dict[StoredTensor, _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        tensor = InMemory(value) if isinstance(value, torch.Tensor) else value
        if not isinstance(tensor, StoredTensor):
            return NotImplemented
        storage = self.storages.setdefault(tensor, _Storage(str(len(self.storages)), tensor.nbytes))
        shape = tuple(tensor.shape)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return rebuild_tensor, (storage, 0, shape, strides, False, OrderedDict(), tensor.dtype)

    def persistent_id(self, value: Any) -> Any:
        return ("storage", torch.UntypedStorage, value.key, "cpu", value.nbytes) if type(value) is _Storage else None


def save(saved: Any, file: IO[bytes], progress: Callable[[int], Any] = lambda _: None) -> None:
    """Tensors that are equal as `StoredTensor`s are written once, and load as a tie."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(saved)
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, parts: Iterable[Any]) -> None:
            record = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + 30 + len(record.filename) + 4 + _ZIP64_FIELD) % _ALIGNMENT
            record.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(record, "w", force_zip64=True) as output:
                output.writelines(parts)

        add("data.pkl", [pickled.getvalue()])
        add("byteorder", [b"little"])
        for tensor, storage in pickler.storages.items():
            add(f"data/{storage.key}", stream(tensor, file, progress))
        add("version", [b"3\n"])
