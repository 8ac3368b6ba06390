"""Records the operators that pick, join or pad rows, and so change only which row is where."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memopt._compat.torch import FakeTensor, OpOverload, is_mutating
from lightning_memopt.loss.deferred import Deferred, Window
from lightning_memopt.loss.expression import Index, Rows
from lightning_memopt.loss.head import Head
from lightning_memopt.loss.rowwise import Arguments, call, class_dim, name_of, on_meta, rows_of

aten = torch.ops.aten

Indices = Sequence[Tensor | None]
PADDING = {"slice_backward": aten.slice.Tensor, "select_backward": aten.select.int}
BLANK = {"zeros", "new_zeros", "new_empty", "new_empty_strided"}


def indexing(operator: OpOverload, arguments: Arguments) -> Any:
    """Returns the operator's result, or None if that takes the full values."""
    name, first = name_of(operator), next(iter(arguments.values()))
    if name in ("cat", "stack"):
        return _joined(operator, arguments)
    if not isinstance(first, Deferred) or (dim := class_dim([first], first.ndim)) is None:
        return None
    if name.startswith("new_") or name in PADDING:
        return _created(operator, arguments, first, dim)
    if name in ("index_select", "index_add") and arguments.get("alpha", 1) == 1:
        indices: list[Any] = [None] * (arguments["dim"] % first.ndim) + [arguments["index"].flatten()]
        values, adds = arguments.get("source"), True
    elif name in ("index", "index_put", "_index_put_impl"):
        indices, values, adds = arguments["indices"], arguments.get("values"), arguments.get("accumulate", False)
    else:
        return None
    if values is not None:
        first = first if is_mutating(operator) else first.clone()
        is_mask = len(indices) == 1 and (indices[0].dtype, indices[0].shape) == (torch.bool, first.shape)
        if is_mask and values.numel() == 1 and not adds:
            return first.masked_fill_(indices[0], values.reshape(()))
    if any(isinstance(each, Deferred) for each in indices):
        return None
    return _picked(first, dim, indices) if values is None else _put(first, indices, values, adds)


def _created(operator: OpOverload, arguments: Arguments, first: Deferred, dim: int) -> Tensor | None:
    name, layout = name_of(operator), on_meta(operator, arguments)
    if name in PADDING:
        if layout is None:
            return None
        dim += name == "select_backward" and arguments["dim"] % layout.ndim <= dim
        return blank(type(first), operator, arguments, layout, dim, first.heads)
    is_blank = (
        name in BLANK and layout is not None and layout.numel() and arguments.get("device") in (None, first.device)
    )
    if is_blank and (alike := [each for each, size in enumerate(layout.shape) if size == first.shape[dim]]):
        dim = dim if layout.ndim == first.ndim and dim in alike else alike[-1]
        return blank(type(first), operator, arguments, layout, dim, first.heads)
    return call(operator, arguments | {"self": torch.empty(0, dtype=first.dtype, device=first.device)})


def blank(
    kind: type[Deferred], operator: OpOverload, arguments: Arguments, layout: Tensor, dim: int, heads: Iterable[Head]
) -> Tensor:
    """Returns deferred zeros, with the first argument written into them if the operator pads."""
    first = next(iter(arguments.values()))
    device = first.device if isinstance(first, Tensor) else arguments.get("device")
    result = kind.holding(torch.zeros((), dtype=layout.dtype, device=device), layout, dim, heads)
    if view := PADDING.get(name_of(operator)):
        view(result, *list(arguments.values())[2:]).copy_(first)
    return result


def _joined(operator: OpOverload, arguments: Arguments) -> Tensor | None:
    parts, layout = arguments["tensors"], on_meta(operator, arguments)
    if layout is None or any(part.ndim != parts[0].ndim for part in parts):
        return None
    if (dim := class_dim(parts, parts[0].ndim)) is None:
        return None
    along, like = arguments.get("dim", 0) % layout.ndim, next(each for each in parts if isinstance(each, Deferred))
    is_stack = name_of(operator) == "stack"
    result = like.holding(like.new_zeros((), dtype=layout.dtype), layout, dim + (is_stack and along <= dim), like.heads)
    places = result.unbind(along) if is_stack else result.split([part.shape[along] for part in parts], along)
    for place, part in zip(places, parts, strict=True):
        if part.numel():
            place.copy_(part)
    return result


def _spelled_out(indices: Indices, tensor: Deferred, *, is_repeat: bool = False) -> list[Tensor | None] | None:
    """Returns an index or None for each dimension, on the host and without masks. None leaves a mistake to PyTorch."""
    result: list[Tensor | None] = []
    shape, on_host = tensor.shape, partial(next(iter(tensor.heads)).on_host, is_repeat=is_repeat)
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if not index.ndim or index.shape != shape[len(result) : len(result) + index.ndim]:
                return None
            result += on_host(index).nonzero().unbind(1)
        elif isinstance(index, FakeTensor):
            result.append(torch.zeros(index.shape, dtype=torch.int64, device="cpu"))
        else:
            result.append(None if index is None else on_host(index))
    return result + [None] * (len(shape) - len(result)) if len(result) <= len(shape) else None


def _select(numbers: Index, dim: int, indices: list[Tensor | None]) -> tuple[Index, int | None]:
    """Indexes the rows `numbers`. Also returns where the classes end up, unless they are indexed too."""
    where = [slice(None) if index is None else index.numpy() for index in indices]
    if indices[dim] is not None:
        where[dim] = np.zeros_like(where[dim])
        return np.expand_dims(numbers, dim)[tuple(where)], None
    marked = np.stack([numbers, ~numbers], dim)[tuple(where)]  # two stand for the classes
    if not marked.size:
        return marked, None
    dim = next(each for each in range(marked.ndim) if marked.shape[each] == 2 and marked.take(1, each).flat[0] < 0)
    return marked.take(0, dim), dim


def _classes(shape: Sequence[int], dim: int, indices: list[Tensor | None], device: torch.device) -> Tensor:
    """Returns the class of each element that `indices` pick."""
    classes = torch.arange(shape[dim], device="cpu").view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)
    return aten.index(classes, indices).to(device)


def _is_list_of_classes(indices: list[Tensor | None], dim: int) -> bool:
    return [None if index is None else index.ndim for index in indices] == [
        1 if each == dim else None for each in range(len(indices))
    ]


def _picked(tensor: Deferred, dim: int, given: Indices) -> Tensor | None:
    if (indices := _spelled_out(given, tensor)) is None:
        return None
    if _is_list_of_classes(indices, dim):
        return tensor.index_select(dim, _listed(indices[dim], tensor, dim))
    window = tensor.window()
    assert window
    node, numbers = tensor.rows(window)
    numbers, new_dim = _select(numbers, dim, indices)
    if not numbers.size:
        nothing = aten.index(torch.zeros(1, device="cpu").expand(tensor.shape), indices)
        return nothing.to(tensor.device, tensor.dtype)
    at = numbers.ndim if new_dim is None else new_dim
    shape = (*numbers.shape[:at], tensor.shape[dim], *numbers.shape[at:])
    layout = torch.empty(shape, dtype=tensor.dtype, device="meta")
    rows = tensor.of(layout, tensor.device, at, Rows(node, numbers.flatten()))
    if new_dim is not None:
        return rows
    return rows.gather(-1, _classes(tensor.shape, dim, indices, tensor.device)[..., None])[..., 0].clone()


def _listed(index: Any, tensor: Tensor, dim: int) -> Tensor:
    return index.where(index >= 0, index + tensor.shape[dim]).to(tensor.device)


def _put(tensor: Any, given: Indices, values: Tensor, adds: bool) -> Tensor | None:
    window = tensor.window()
    if (indices := _spelled_out(given, tensor, is_repeat=adds)) is None or values.dtype != tensor.dtype:
        return None
    if _is_list_of_classes(indices, dim := window.dim):
        index = _listed(indices[dim], tensor, dim)
        values = values.expand(*tensor.shape[:dim], len(index), *tensor.shape[dim + 1 :]).to(tensor.device)
        if adds:
            return tensor.index_add_(dim, index, values)
        return tensor.scatter_(dim, index.view(-1, *[1] * (tensor.ndim - dim - 1)).expand(values.shape), values)
    places, new_dim = _select(window.places, dim, indices)
    if not places.size:
        return tensor
    if new_dim is None:
        if not adds:
            return None
        layout = torch.empty(*places.shape, tensor.shape[dim], dtype=tensor.dtype, device="meta")
        zeros = tensor.holding(tensor.new_zeros(()), layout, new_dim := places.ndim, tensor.heads)
        classes = _classes(tensor.shape, dim, indices, tensor.device)
        values = zeros.scatter_add(-1, classes[..., None], values.expand(places.shape)[..., None])
    shape = (*places.shape[:new_dim], tensor.shape[dim], *places.shape[new_dim:])
    values = values.to(tensor.device).expand(shape)
    if isinstance(values, Deferred) and class_dim([values], len(shape)) != new_dim:
        return None
    tensor.write(Window(new_dim, places, window.classes), rows_of(values, shape, new_dim), adds=adds)
    return tensor
