"""Shows along which dimension a block treats its rows one by one, from the operators that it runs on fake tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    FakeTensor,
    TorchDispatchMode,
    flattened,
    forward_hook_tables,
    named_argument,
    needs_values_errors,
    tensors_in,
    version_of,
    without_fake_tracebacks,
)
from lightning_memopt.blocks.huggingface import fresh_stand_in
from lightning_memopt.blocks.parity import TENSOR_PARALLEL
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.routing import Forward
from lightning_memopt.errors import summary

NOT_ORDINARY = "it takes a sparse or nested tensor, or a subclass"
FEWEST_ROWS = 2  # in a slice. Code such as `squeeze()` treats a size of 1 in a way of its own

# These keep the rows of any dimension apart that they leave in their result and do not name. Others, such as
# convolutions and attention, are trusted with the leading one only.
_IN_ANY_DIMENSION = {
    *("mm", "addmm", "bmm", "baddbmm", "native_layer_norm", "_fused_rms_norm", "embedding", "clone", "copy_"),
    *("_to_copy", "_unsafe_view", "fill_", "zero_", "mkldnn_rnn_layer", "_cudnn_rnn", "repeat", "stack"),
}
_UNIFORM = {"expand", "repeat", "empty", "empty_strided", "zeros", "ones", "full"}  # all their rows are alike


class NoCut(Exception):
    """Says why a block's rows cannot be computed apart."""


@dataclass(frozen=True)
class Cut:
    dim: int
    size: int  # of that dimension, in the call that was examined
    arguments: tuple[int, ...]  # the positions, among the flattened ones, of those that have it
    results: tuple[tuple[int, tuple[int, ...]], ...]  # each tensor's own such dimension, and its order in memory


class _Operation(NamedTuple):
    operator: Any
    inputs: list[torch.Size]
    outputs: list[torch.Size]
    named: list[int]  # the dimensions that it is told to work along


def slices_of(size: int, most: int) -> int:
    return max(1, min(most, size // FEWEST_ROWS))


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.layout == torch.strided and not tensor.is_nested
    )


def find_cut(
    block: nn.Module, forward: Forward, arguments: Any, fakes: AbstractContextManager[Any], most_slices: int
) -> Cut:
    """Returns the batch's dimension, or the next if that allows more slices. `arguments` is `(args, kwargs)`."""
    if any(forward_hook_tables(list(block.modules())[1:])):
        raise NoCut("hooks inside it would see each slice")
    first = next((tensor for tensor in tensors_in(arguments) if tensor.ndim), None)
    sizes = list(enumerate(first.shape[:2] if first is not None else ()))
    reasons = []
    for dim, size in sorted(sizes, key=lambda item: -slices_of(item[1], most_slices)):
        try:
            if slices_of(size, most_slices) > 1:
                return _examined(block, forward, arguments, fakes, dim, size, size // slices_of(size, most_slices))
        except NoCut as reason:
            reasons.append((dim, str(reason)))
    raise NoCut(min(reasons)[1] if reasons else "its first input has too few rows")


def _examined(block: nn.Module, forward: Forward, arguments: Any, fakes: Any, dim: int, size: int, rows: int) -> Cut:
    leaves, rebuild = flattened(arguments)
    cut = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.shape[dim:][:1] == (size,))

    def with_rows(count: int) -> Any:
        def fake(position: int, leaf: Tensor) -> Tensor:
            shape = [count if position in cut and index == dim else length for index, length in enumerate(leaf.shape)]
            return torch.empty(shape, dtype=leaf.dtype, device=leaf.device)

        return rebuild(
            [fake(*item) if isinstance(item[1], Tensor) else fresh_stand_in(item[1]) for item in enumerate(leaves)]
        )

    def grown(whole: torch.Size, part: torch.Size) -> int | None:
        """Returns the one dimension that follows the rows, if any does."""
        dims = [at for at, (one, other) in enumerate(zip(whole, part, strict=False)) if one != other]
        if len(whole) != len(part) or len(dims) > 1 or (dims and whole[dims[0]] * rows != part[dims[0]] * size):
            raise NoCut("a tensor in it does not grow in proportion to its rows")
        return dims[0] if dims else None

    (whole, results), (part, partial_results) = (_run(block, forward, fakes, with_rows, each) for each in (size, rows))
    if [each.operator for each in whole] != [each.operator for each in part] or len(results) != len(partial_results):
        raise NoCut("it takes another path for fewer rows")
    for one, other in zip(whole, part, strict=True):
        _require_rows_apart(one, other, grown)
    layouts = []
    for one, other in zip(results, partial_results, strict=True):
        if not isinstance(one, Tensor):
            if one is not other and not (type(one) in (int, float, str) and one == other):
                raise NoCut(f"it returns a {type(one).__name__}, which cannot be joined")
        elif not is_ordinary(one) or (own := grown(one.shape, other.shape)) is None:
            raise NoCut("one of its results has no rows")
        else:
            layouts.append((own, tuple(sorted(range(one.ndim), key=one.stride().__getitem__, reverse=True))))
    return Cut(dim, size, cut, tuple(layouts))


def _run(
    block: nn.Module, forward: Forward, fakes: Any, with_rows: Callable[[int], Any], rows: int
) -> tuple[list[_Operation], list[Any]]:
    with fakes:
        args, kwargs = with_rows(rows)
    snapshot, inputs = Snapshot(block, (), {}), tensors_in((args, kwargs))
    with snapshot.rewound(), torch.no_grad(), without_fake_tracebacks():
        try:
            with fakes, _Operations() as operations:
                output = forward(*args, **kwargs)
        except NoCut:
            raise
        except needs_values_errors() as error:
            raise NoCut("what it does depends on the values of its input") from error
        except Exception as error:
            raise NoCut(f"it does not run on a slice ({summary(error)})") from error
        if changed := snapshot.first_change():
            raise NoCut(f"each call changes {changed}")
    if any(map(version_of, inputs)):
        raise NoCut("it overwrites one of its inputs")
    return operations.seen, flattened(output)[0]


def _require_rows_apart(
    whole: _Operation, part: _Operation, grown: Callable[[torch.Size, torch.Size], int | None]
) -> None:
    operator, name = whole.operator, whole.operator.overloadpacket.__name__
    mixes = NoCut(f"`{name}` relates its rows to each other")
    if len(whole.inputs) != len(part.inputs) or len(whole.outputs) != len(part.outputs):
        raise mixes
    inputs = [(shape, grown(shape, other)) for shape, other in zip(whole.inputs, part.inputs, strict=True)]
    inputs = [(shape, dim) for shape, dim in inputs if dim is not None]
    outputs = list(map(grown, whole.outputs, part.outputs))
    if name.startswith("new_") or name.endswith("_like"):  # these read no values
        return
    if not inputs:
        if name not in _UNIFORM and any(dim is not None for dim in outputs):
            raise NoCut(f"`{name}` gives each row a value by its position")
        return
    if None in outputs:
        raise mixes
    if name in ("unsqueeze", "squeeze", "transpose", "permute", "stack"):
        return
    if any(dim in [each % len(shape) for each in whole.named] for shape, dim in inputs):
        raise mixes
    is_local = operator.is_view or torch.Tag.pointwise in operator.tags or whole.named or name in _IN_ANY_DIMENSION
    if not is_local and any(dim for _, dim in inputs):
        raise mixes


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Operation] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "prim":
            return operator(*args, **kwargs)
        if operator.namespace not in ("aten", TENSOR_PARALLEL):
            raise NoCut(f"nothing is known of `{operator.name()}`")
        if _draws(operator, args, kwargs):
            raise NoCut("it draws random numbers, and slices would get others")
        result = operator(*args, **kwargs)
        # Beside their values, fused kernels return seeds and scratch space.
        first, *others = tensors_in(result) or [torch.empty(0, device="meta")]
        outputs = [first, *(each for each in others if each.is_floating_point() and each.ndim and each.numel())]
        dims: Any = next(
            (own for name in ("dim", "dims") if (own := named_argument(operator, name, args, kwargs)) is not None), []
        )
        dims = -1 if operator.namespace == TENSOR_PARALLEL else dims  # they act on the features
        inputs = [tensor.shape for tensor in tensors_in((args, kwargs))]
        self.seen.append(_Operation(operator, inputs, [each.shape for each in outputs], flattened(dims)[0]))
        return result


def _draws(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention and recurrent layers count as random, though they draw only for their dropout."""
    rates = [named_argument(operator, name, args, kwargs) for name in ("dropout_p", "dropout")]
    is_layer = "attention" in operator.name() or "rnn" in operator.name()
    return torch.Tag.nondeterministic_seeded in operator.tags and (not is_layer or any(rates))
