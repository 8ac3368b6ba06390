"""Reads what `torch.save` wrote, in its zip form or the one before PyTorch 1.6, leaving the tensors in the file."""

import copy
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import torch

from lightning_memopt.checkpoint import archive, unpickling
from lightning_memopt.checkpoint.files import FileRange, checked_shape, checked_size, decoding, reading
from lightning_memopt.checkpoint.tensors import InFile, StoredTensor, Strided
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

ZIP_MAGIC = archive.MAGIC
_HEAD = 32
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # a pickled number

STORAGE_CLASSES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
}
CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{f"{module}.{name}": dtype for dtype, name in STORAGE_CLASSES.items() for module in ("torch", "torch.cuda")},
    "torch.storage.UntypedStorage": torch.uint8,
}
SIZE_BUILDER = {"torch.Size": lambda sizes: torch.Size(checked_shape(sizes))}

_MAX_BROADCAST = 1 << 20  # elements that a view may have beyond those of its storage


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    record: archive.Record


def is_torch_file(path: Path) -> bool:
    head = FileRange(path).read(_HEAD)
    return head.startswith(ZIP_MAGIC) or _LEGACY_MAGIC in head


def load(path: Path, start: int = 0, length: int | None = None, size: int | None = None) -> Any:
    """The saved object, with `StoredTensor`s for tensors. The other arguments pick a file within a file."""
    with decoding(path):
        window = FileRange(path, start, length, size)
        head = window.read(_HEAD)
        window.seek(0)
        if head.startswith(ZIP_MAGIC):
            return _load_zip(window)
        if _LEGACY_MAGIC in head:
            return _load_legacy(path, cast(IO[bytes], window), start, window.length)
        if (
            length is not None or not head.strip(b"\0") or ZIP_MAGIC.startswith(head)
        ):  # where it must be one, or is blank
            raise CheckpointError("it is truncated or damaged.")
        raise UnknownCheckpointError(f"it was not written by `torch.save`, and begins with {head!r}.")


def open_archive(path: Path) -> archive.Reader:
    """Finds the records and their checksums, and unpickles nothing."""
    with decoding(path):
        return archive.Reader(FileRange(path))


def is_tensor(value: Any) -> bool:
    """Also for the kinds that stay stand-ins: sparse, quantized and meta tensors, and wrappers such as DTensor."""
    return isinstance(value, StoredTensor) or (isinstance(value, StandIn) and "._rebuild_" in value.name)


def _load_zip(window: FileRange) -> Any:
    records = archive.Reader(window)
    if records.contents.get("byteorder", b"little") != b"little":
        raise UnknownCheckpointError("it was written on a big-endian machine.")
    with (reading if records.has_checksums else decoding)(window.path):
        pickled = io.BytesIO(records.contents[archive.PICKLE])
        return _unpickle(window.path, pickled, lambda key, dtype: records.tensors[key])


def _load_legacy(path: Path, window: IO[bytes], start: int, length: int) -> Any:
    """Three pickles of header, the object, a list of storages, and then each storage after its length."""
    for _ in range(3):
        unpickling.load(window)
    position = window.tell()
    dtypes: dict[str, torch.dtype] = {}

    def note(key: str, dtype: torch.dtype) -> archive.Record:
        dtypes[key] = dtype
        return archive.Record(0, length)

    _unpickle(path, window, note)  # only to learn the dtypes, without which the storages cannot be found
    places = {}
    for key in unpickling.load(window):
        nbytes = int.from_bytes(window.read(8), "little") * dtypes[key].itemsize
        if window.tell() + nbytes > length:
            raise CheckpointError("it is truncated.")
        places[key] = archive.Record(start + window.tell(), nbytes)
        window.seek(nbytes, 1)
    window.seek(position)
    return _unpickle(path, window, lambda key, dtype: places[key])


def _parameter(data: Any, requires_grad: Any, *_: Any) -> Any:
    if isinstance(data, StoredTensor):
        data = copy.copy(data)
        data.requires_grad = bool(requires_grad)
    return data


def _unpickle(path: Path, pickled: IO[bytes], locate: Callable[[str, torch.dtype], archive.Record]) -> Any:
    def persistent(identity: Any) -> Any:
        if identity[0] != "storage":  # the older form keeps the source of modules like this
            return unpickling.Global("torch.nn.Module", "torch.nn")
        return Storage(identity[1], locate(identity[2], identity[1]))

    def tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
        dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
        shape, strides, offset = checked_shape(shape), tuple(map(checked_size, strides)), checked_size(offset)
        count, record = math.prod(shape), storage.record
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if count else 0
        if (count and (offset + span) * dtype.itemsize > record.nbytes) or count > span + _MAX_BROADCAST:
            raise CheckpointError(f"it has a tensor of shape {list(shape)} that its data cannot hold.")
        first = record.offset + offset * dtype.itemsize
        expected = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if not count or all(
            size == 1 or ours == row_major for size, ours, row_major in zip(shape, strides, expected, strict=True)
        ):
            return InFile(path, first, shape, dtype, record.checksums)
        return Strided(InFile(path, first, [span], dtype, record.checksums), shape, strides)

    builders: dict[str, unpickling.Builder] = {
        **SIZE_BUILDER,
        "torch._utils._rebuild_tensor": tensor,
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": tensor,
        "torch._utils._rebuild_parameter": _parameter,
        "torch._utils._rebuild_parameter_with_state": _parameter,
    }
    # A tensor with attributes of its own, as DeepSpeed's partitions have.
    builders["torch._tensor._rebuild_from_type_v2"] = builders["torch._tensor._rebuild_from_type"] = (
        lambda rebuild, kind, args, state: builders[rebuild.name](*args) if rebuild.name in builders else None
    )
    return unpickling.load(pickled, builders, CONSTANTS, persistent)
