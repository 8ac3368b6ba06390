"""Builds NumPy arrays from what a pickle says about them, without handing it to NumPy's own unpickling."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from lightning_memopt.checkpoint.files import checked_shape
from lightning_memopt.checkpoint.unpickling import Global, StandIn


def from_stand_in(value: StandIn, element: Callable[[Any], Any]) -> Any:
    """Returns the array or the number, or None if it is neither. `element` makes the items of an array of objects."""
    try:
        match value.name.rpartition(".")[2], value.args:
            case "scalar", (dtype, data):
                number = np.frombuffer(data, _dtype(dtype))[0] if data else _dtype(dtype).type()
                return number.item() if number.dtype.kind in "biufSU" else number
            case "_frombuffer", (data, dtype, shape, order):
                return _array(data, _dtype(dtype), checked_shape(shape), order, element)
            case "_reconstruct", (Global(name="numpy.ndarray"), *_):
                *_, shape, dtype, is_fortran, data = value.state
                return _array(data, _dtype(dtype), checked_shape(shape), "F" if is_fortran else "C", element)
    except (AttributeError, LookupError, TypeError, ValueError):  # a dtype from an extension, for one
        pass
    return None


def allowed() -> AbstractContextManager[Any]:
    """Lets `torch.load(weights_only=True)` build arrays of numbers, so that a merged file resumes as its shards do."""
    makers = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.int8().__reduce__()[0]]
    codes = f"?{np.typecodes['AllInteger']}{np.typecodes['AllFloat']}SU"
    needed: set[Any] = {*makers, *(type(np.dtype(code)) for code in codes)}
    # On leaving, PyTorch withdraws all that it was given, also what the user had allowed before.
    return torch.serialization.safe_globals(list(needed - set(torch.serialization.get_safe_globals())))


def _array(data: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any, element: Callable[[Any], Any]) -> np.ndarray:
    if dtype.kind == "O":  # its items are listed in row-major order, whatever the layout
        return np.fromiter(map(element, data), object, len(data)).reshape(shape)
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order="K")  # it refuses a dtype with pointers


def _dtype(saved: StandIn) -> np.dtype:
    code, (_, byte_order, subarray, names, fields, size, *rest) = saved.args[0], saved.state
    if subarray:
        return np.dtype((_dtype(subarray[0]), checked_shape(subarray[1])))
    if names:
        formats, offsets = [_dtype(fields[name][0]) for name in names], [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count, *_ = rest[-1][1]
        code += f"[{count}{unit.decode()}]" if unit != b"generic" else ""
    return np.dtype(object if code.startswith("O") else byte_order + code)
