"""Safetensors: the length of a JSON header, the header, and the tensors' bytes."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from lightning_memopt.checkpoint.files import checked_shape, checked_size
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.streaming import stream
from lightning_memopt.checkpoint.tensors import InFile, StoredTensor
from lightning_memopt.errors import CheckpointError

SUFFIX = ".safetensors"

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
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise CheckpointError("it is truncated.")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    weights: dict[str, StoredTensor] = {}
    for name, entry in header.items():
        shape, dtype = checked_shape(entry["shape"]), _DTYPES[entry["dtype"]]
        first, last = map(checked_size, entry["data_offsets"])
        if last - first != math.prod(shape) * dtype.itemsize or start + last > size:
            raise CheckpointError(f"it is truncated, or does not hold {name} with its shape {list(shape)}.")
        weights[name] = InFile(path, start + first, shape, dtype)
    return LogicalState("safetensors", weights)


def write(weights: Mapping[str, StoredTensor], file: IO[bytes], progress: Callable[[int], Any]) -> None:
    """The format has no ties, so each alias is written out, and a strict load finds every name."""
    if unknown := [name for name, tensor in weights.items() if tensor.dtype not in _NAMES]:
        raise CheckpointError(f"safetensors has no {weights[unknown[0]].dtype}, the dtype of {unknown[0]}.")
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        file.writelines(stream(tensor, file, progress))
