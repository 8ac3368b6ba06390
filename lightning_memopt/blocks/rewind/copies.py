"""Copies, compares and restores the values of a tensor or a NumPy array."""

import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import storage_id, unobserved

Values = Tensor | np.ndarray

_ROW = 1021  # words. A prime, so that a table's own rows do not line up with it
_PIECE = 1 << 18  # elements of an array that are read at a time


class TensorCopy:
    """The bytes of a tensor, and where they lie: `tensor.data = ...` moves it."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        self.label, self.original = label, tensor
        with unobserved():
            self._data, self._bytes = tensor.data, _bytes_of(tensor)
            self._values = self._bytes.clone()

    def has_moved(self) -> bool:
        return not self.original.is_set_to(self._data) and bool(self.original.numel() or self._data.numel())

    def differs(self) -> bool | Tensor:
        """On a GPU it returns a flag there, so that the caller chooses when to wait for it."""
        with unobserved():
            is_aligned = not (self._bytes.data_ptr() % 8 or len(self._bytes) % 8) and len(self._bytes)
            one, other = (each.view(torch.int64) if is_aligned else each for each in (self._bytes, self._values))
            return self.has_moved() or _differ(one, other)

    def again(self) -> "TensorCopy":
        """Returns a copy of what now lies where the tensor lay."""
        return TensorCopy(self.label, self._data)

    def restore(self) -> None:
        with unobserved():
            self._bytes.copy_(self._values)
            if self.has_moved():
                self.original.data = self._data


class ArrayCopy:
    def __init__(self, label: str, array: np.ndarray) -> None:
        self.label, self.original, self._values = label, array, array.copy()

    def has_moved(self) -> bool:
        return False

    def differs(self) -> bool:
        return self.original.tobytes() != self._values.tobytes()

    def again(self) -> "ArrayCopy":
        return ArrayCopy(self.label, self.original)

    def restore(self) -> None:
        self.original[...] = self._values


Copy = TensorCopy | ArrayCopy


def copy_of(label: str, values: Values) -> Copy:
    return TensorCopy(label, values) if isinstance(values, Tensor) else ArrayCopy(label, values)


class Checksum:
    """Tells of a change as a copy would, and takes next to no memory."""

    def __init__(self, values: Values) -> None:
        self._original, self._sums = values, _sums(values)

    def differs(self) -> bool | Tensor:
        with unobserved():
            return _differ(self._sums, _sums(self._original))


@contextmanager
def copied_to_file(array: np.ndarray) -> Iterator[list[bool]]:
    """Restores an array of numbers from a temporary file. The list then says whether that was needed."""
    checksum = Checksum(array)
    was_written: list[bool] = []
    with tempfile.TemporaryFile() as file:
        file.writelines(piece.tobytes() for piece in _pieces(array))
        try:
            yield was_written
        finally:
            if checksum.differs():
                was_written.append(True)
                file.seek(0)
                for start in range(0, array.size, _PIECE):
                    array.flat[start : start + _PIECE] = np.frombuffer(file.read(_PIECE * array.itemsize), array.dtype)


def _differ(one: Tensor, other: Tensor) -> bool | Tensor:
    return not torch.equal(one, other) if one.is_cpu else (one != other).any()


def _sums(values: Values) -> Tensor:
    """Sums the rows and the columns of its words, so that values which only change places show too."""
    with unobserved():
        if isinstance(values, Tensor):
            data = _bytes_of(values)
        elif values.flags.forc and not values.dtype.hasobject:
            data = torch.from_numpy(np.asarray(values).ravel("K").view(np.uint8))
        else:
            return torch.tensor([zlib.crc32(piece.tobytes()) for piece in _pieces(values)], device="cpu")
        head = -data.data_ptr() % 8
        tail = head + max(len(data) - head, 0) // (8 * _ROW) * (8 * _ROW)
        if data.is_cpu:  # an array may begin anywhere, and PyTorch views only aligned offsets
            words = torch.from_numpy(data[head:tail].numpy().view(np.int64)).view(-1, _ROW)
        else:
            words = data[head:tail].view(torch.int64).view(-1, _ROW)
        return torch.cat([words.sum(0), words.sum(1), data[:head].long(), data[tail:].long()])


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    flat: Any = np.asarray(array).reshape(-1) if array.flags.c_contiguous else np.asarray(array).flat
    return (flat[start : start + _PIECE] for start in range(0, array.size, _PIECE))


def _bytes_of(tensor: Tensor) -> Tensor:
    span: Any = tensor.storage_offset() * tensor.element_size(), (extent_of(tensor),)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage(), *span)


def can_copy(values: Values) -> bool:
    if isinstance(values, np.ndarray):
        return values.flags.writeable
    is_ordinary = type(values) is Tensor or isinstance(values, nn.Parameter)
    is_dense = is_ordinary and values.layout == torch.strided and not (values.is_nested or values.is_quantized)
    return is_dense and not values.is_meta and not nn.parameter.is_lazy(values) and _fits_storage(values)


def _fits_storage(tensor: Tensor) -> bool:
    """A sharded weight may have a shape and no memory."""
    return not tensor.numel() or (storage_id(tensor) != 0 and extent_of(tensor) <= tensor.untyped_storage().nbytes())


def extent_of(values: Values) -> int:
    """Returns how many bytes a copy takes."""
    if isinstance(values, np.ndarray) or values.is_contiguous():
        return values.nbytes
    last = sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return (last + 1) * values.element_size()
