"""Safetensors: the length of a JSON header, the header, and the tensors' bytes.

The format has no checksums. Ours are a JSON string in the header's `__metadata__`, which other readers pass over.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from lightning_memopt.checkpoint.checksums import Checksums, crc32, crc32_combine, crc32_of_json
from lightning_memopt.checkpoint.files import FileRange, checked_shape, checked_size, decoding
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.streaming import stream
from lightning_memopt.checkpoint.tensors import InFile, StoredTensor, raw_bytes
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError, UnknownCheckpointError

SUFFIX = ".safetensors"

_CHECKSUMS = "memopt_crc32"
_DCP_SHARDS = "DCP_SHARDING_INFO"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read(path: Path) -> LogicalState:
    file = FileRange(path)
    head = file.read(32)
    file.seek(8)
    start, size = 8 + int.from_bytes(head[:8], "little"), file.length
    if head[8:9] not in (b"", b"{"):
        raise UnknownCheckpointError(f"it is not in the safetensors format, and begins with {head!r}.")
    if start > size:
        raise CheckpointError("it is truncated.")
    with decoding(path):
        header = json.loads(file.read(start - 8))
        metadata = header.pop("__metadata__", None) or {}
        recorded = json.loads(metadata[_CHECKSUMS]) if _CHECKSUMS in metadata else None
        if recorded is not None and int(recorded["header"], 16) != _crc32_of_header(header):
            raise DamagedCheckpointError(f"{path} is damaged: the checksum is wrong for its names, shapes and dtypes.")
    if _DCP_SHARDS in metadata and path.name.startswith("shard-"):
        raise UnknownCheckpointError("it is one rank's part from DCP's HuggingFaceStorageWriter. Consolidate those.")
    checksums = Checksums.current()
    weights: dict[str, StoredTensor] = {}
    for name, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise UnknownCheckpointError(f"{name} has the dtype {entry['dtype']}, which is not supported.")
        shape = checked_shape(entry["shape"])
        first, last = map(checked_size, entry["data_offsets"])
        if last - first != math.prod(shape) * dtype.itemsize or start + last > size:
            raise CheckpointError(f"it is truncated, or does not hold {name} with its shape {list(shape)}.")
        own = [checksums.add(path, start + first, start + last, int(recorded["tensors"][name], 16))] if recorded else []
        weights[name] = InFile(path, start + first, shape, dtype, own)
    return LogicalState("safetensors", weights)


def write(weights: Mapping[str, StoredTensor], file: IO[bytes], progress: Callable[[int], Any]) -> None:
    """The format has no ties, so each alias is written out, and a strict load finds every name."""
    if unknown := [name for name, tensor in weights.items() if tensor.dtype not in _NAMES]:
        raise CheckpointError(f"safetensors has no {weights[unknown[0]].dtype}, the dtype of {unknown[0]}.")
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    crcs = dict.fromkeys(header, 0)
    if not file.seekable():  # the header comes first, so the tensors are read twice
        for name, tensor in ordered:
            for chunk in tensor.chunks():
                crcs[name] = crc32(raw_bytes(chunk), crcs[name])
    file.write(_encoded(header, crcs))
    for name, tensor in ordered:
        crcs[name] = 0
        for data, crc in stream(tensor, file, progress):
            file.write(data)
            crcs[name] = crc32_combine(crcs[name], crc, len(data))
    if file.seekable():
        file.seek(0)
        file.write(_encoded(header, crcs))


def _encoded(header: dict[str, Any], crcs: dict[str, int]) -> bytes:
    """The length does not depend on `crcs`, so they can be filled in last."""
    tensors = {name: f"{crc:08x}" for name, crc in crcs.items()}
    recorded = json.dumps({"header": f"{_crc32_of_header(header):08x}", "tensors": tensors})
    text = json.dumps({"__metadata__": {"format": "pt", _CHECKSUMS: recorded}, **header}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _crc32_of_header(header: dict[str, Any]) -> int:
    """Leaves out the offsets, which the tensors' own checksums prove, and which another writer may choose anew."""
    return crc32_of_json({name: [entry["dtype"], entry["shape"]] for name, entry in header.items()})
