"""Writes a `torch.save` file whose tensors are read a chunk at a time. `torch.save` needs them all in memory."""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO, Any

import torch

from lightning_memopt._compat.torch import rebuild_tensor, saved_storage
from lightning_memopt.checkpoint import archive, pickling, torch_reader
from lightning_memopt.checkpoint.streaming import stream
from lightning_memopt.checkpoint.tensors import InMemory, Joined, StoredTensor
from lightning_memopt.errors import CheckpointError


class Segmented(InMemory):
    """A flat tensor that holds many, which begin and end at `edges`. Each of them gets a checksum of its own."""

    def __init__(self, tensor: torch.Tensor, edges: Iterable[int]) -> None:
        super().__init__(tensor)
        self.spans = list(pairwise([0, *sorted({edge for edge in edges if 0 < edge < self.numel}), self.numel]))


@dataclass
class Pickled:
    """A file to be. Only its tensors can still change, and a caller may put copies in their places."""

    data: bytes
    tensors: list[StoredTensor]  # by the keys that `data` has for them
    spans: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # of those that are segmented

    def write(self, file: IO[bytes], progress: Callable[[int], Any] = lambda _: None) -> None:
        writer = archive.Writer(file)
        writer.add_bytes("data.pkl", self.data)
        writer.add_bytes("byteorder", b"little")
        for key, tensor in enumerate(self.tensors):
            spans = self.spans.get(key, ())
            segments: list[StoredTensor] = [
                Joined([(tensor, *span)], [span[1] - span[0]], "a segment") for span in spans
            ]
            writer.add(f"data/{key}", *(stream(segment, file, progress) for segment in segments or [tensor]))
        writer.add_bytes("version", b"3\n")
        writer.finish()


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

    def with_tensors(self, data: bytes) -> Pickled:
        spans = {key: each.spans for key, each in enumerate(self.storages) if isinstance(each, Segmented)}
        return Pickled(data, list(self.storages), spans)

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


class _StoragePickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.keys: dict[Hashable, str] = {}
        self.tensors: list[StoredTensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            return None
        storage, kind, count = saved_storage(value)
        if (key := self.keys.get((storage, kind))) is None:
            key = self.keys[storage, kind] = str(len(self.tensors))
            self.tensors.append(InMemory(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)))
        return "storage", kind, key, torch.serialization.location_tag(storage), count


def pickled(saved: Any) -> Pickled:
    """Each tensor is written as a dense one. Those that are equal as `StoredTensor`s load as a tie."""
    pickler = _Pickler()
    return pickler.with_tensors(pickler.dumps(saved))


def pickled_as_by_torch(saved: Any) -> Pickled:
    """Keeps all that `torch.save` does: views, sparse tensors, subclasses. The tensors are the storages' bytes."""
    pickler = _StoragePickler(file := io.BytesIO())
    pickler.dump(saved)
    return Pickled(file.getvalue(), pickler.tensors)


def save(saved: Any, file: IO[bytes]) -> None:
    pickled(saved).write(file)


def save_as_read(saved: Any, file: IO[bytes], progress: Callable[[int], Any]) -> None:
    """Saves what was read from other files, with each stand-in as the object that it stands for."""
    pickler = _Pickler()
    pickler.fast = True  # no memo

    def leaf(value: Any) -> bytes:
        if isinstance(value, torch_reader.Storage):
            raise CheckpointError("it holds a bare storage or a quantized tensor, which cannot be merged.")
        return pickler.dumps(value)[2:-1]  # without the protocol and the end

    pickler.with_tensors(pickling.dumps(saved, leaf)).write(file, progress)
