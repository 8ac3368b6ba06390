"""Writes a `torch.save` file whose tensors are read a chunk at a time. `torch.save` needs them all in memory."""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import torch

from lightning_memopt._compat.torch import rebuild_tensor
from lightning_memopt.checkpoint import archive, pickling, torch_reader
from lightning_memopt.checkpoint.streaming import stream
from lightning_memopt.checkpoint.tensors import InMemory, Joined, StoredTensor
from lightning_memopt.errors import CheckpointError


class Segmented(InMemory):
    """A flat tensor that holds many, which begin and end at `edges`. Each of them gets a checksum of its own."""

    def __init__(self, tensor: torch.Tensor, edges: Iterable[int]) -> None:
        super().__init__(tensor)
        inner = sorted({edge for edge in edges if 0 < edge < self.numel})
        spans = pairwise([0, *inner, self.numel])
        self.segments = [Joined([(self, start, stop)], [stop - start], "a segment") for start, stop in spans]


@dataclass(frozen=True)
class _Storage:
    key: str
    nbytes: int


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=2)
        self.storages: dict[StoredTensor, _Storage] = {}

    def dumps(self, value: Any) -> bytes:
        self.file.seek(0)
        self.file.truncate()
        self.dump(value)
        return self.file.getvalue()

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
    pickler = _Pickler()
    _write(pickler.dumps(saved), pickler.storages, file, progress)


def save_as_read(saved: Any, file: IO[bytes], progress: Callable[[int], Any]) -> None:
    """Saves what was read from other files, with each stand-in as the object that it stands for."""
    pickler = _Pickler()
    pickler.fast = True  # no memo

    def leaf(value: Any) -> bytes:
        if isinstance(value, torch_reader.Storage):
            raise CheckpointError("it holds a bare storage or a quantized tensor, which cannot be merged.")
        return pickler.dumps(value)[2:-1]  # without the protocol and the end

    _write(pickling.dumps(saved, leaf), pickler.storages, file, progress)


def _write(
    pickled: bytes, storages: dict[StoredTensor, _Storage], file: IO[bytes], progress: Callable[[int], Any]
) -> None:
    writer = archive.Writer(file)
    writer.add_bytes("data.pkl", pickled)
    writer.add_bytes("byteorder", b"little")
    for tensor, storage in storages.items():
        segments = tensor.segments if isinstance(tensor, Segmented) else [tensor]
        writer.add(f"data/{storage.key}", *(stream(segment, file, progress) for segment in segments))
    writer.add_bytes("version", b"3\n")
    writer.finish()
