"""Records an operator that treats each token by itself, and runs it in chunks if its result is small.

An operator is sorted by what it does with the classes: it is element-wise, works along them, or reduces them. It then
runs unchanged on a few rows at a time. That serves the backward pass too, whose formulas are made of such operators.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from lightning_memopt._compat.torch import OpOverload, argument_names, is_mutating, named_argument, tensors_in
from lightning_memopt.loss.deferred import Deferred, constant, without
from lightning_memopt.loss.evaluation import Pass, Reduction, plainly
from lightning_memopt.loss.expression import Apply, Node, Rows, ZeroRule, every_row

aten = torch.ops.aten

Arguments = dict[str, Any]

# PyTorch tags all other element-wise operators.
_ELEMENTWISE = {
    *("_to_copy", "copy", "fill", "zero", "where", "masked_fill", "eq", "rsub", "floor_divide", "hardswish"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "log_sigmoid_forward", "log_sigmoid_backward"),
    *("softplus_backward", "hardtanh_backward", "leaky_relu_backward", "elu_backward", "mish_backward"),
    *("hardswish_backward", "hardsigmoid_backward", "hardshrink_backward", "softshrink_backward"),
}
_ELEMENTWISE_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
# These give the same result if they reduce the classes first and the tokens afterwards.
_IN_TWO_STAGES = {name: name for name in ("sum", "mean", "amax", "amin", "logsumexp", "any", "all")}
_IN_TWO_STAGES |= {"max": "amax", "min": "amin"}
_IN_PAIRS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "mean": torch.add, "logsumexp": torch.logaddexp}
_WITH_AN_INDEX = {"gather", "scatter", "scatter_add"}
_WITH_A_LIST_OF_CLASSES = {"index_select", "index_add", "index_fill"}
_ALONG_A_DIMENSION = {
    *_IN_TWO_STAGES,
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "cumsum", "logcumsumexp"),
    *("argmax", "argmin", "topk", "sort", "kthvalue", "median", "var", "std", "linalg_vector_norm", "count_nonzero"),
    *_WITH_AN_INDEX,
    *_WITH_A_LIST_OF_CLASSES,
}
_SMALL = 16  # a result is computed at once if it has this many times fewer columns
_NONE, _MEAN = 0, 1  # values of `reduction`


def name_of(operator: OpOverload) -> str:
    """Returns the name that an operator has in common with its in-place variant."""
    return operator.overloadpacket.__name__.removesuffix("_")


def on_meta(operator: Callable[..., Any], arguments: Arguments) -> Any:
    """Returns the layouts of an operator's results, or None if PyTorch refuses the call, as it then will again."""

    def meta(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("meta")
        if not isinstance(value, Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    try:
        return call(operator, fx.node.map_aggregate(arguments, meta))
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        return None


def call(operator: Callable[..., Any], arguments: Arguments) -> Any:
    first, *others = arguments
    return operator(arguments[first], **{name: arguments[name] for name in others})


def class_dim(operands: Sequence[Tensor], ndim: int) -> int | None:
    """Returns where the deferred operands have their classes, once broadcast, if they agree."""
    windows = [(each.window(), each.ndim) for each in operands if isinstance(each, Deferred)]
    dims = {None if not window or window.dim is None else window.dim + ndim - own for window, own in windows}
    return dims.pop() if len(dims) == 1 else None


def rows_of(tensor: Tensor, shape: Sequence[int], dim: int) -> Rows:
    """Returns a row of `tensor` for each token of `shape`."""
    if not isinstance(tensor, Deferred):
        return constant(tensor, shape, dim)
    window = tensor.window()
    assert window
    node, numbers = tensor.rows(window)
    return Rows(node, np.broadcast_to(numbers, without(shape, dim)).flatten())


def rowwise(operator: OpOverload, arguments: Arguments) -> Any:
    """Returns the operator's result, or None if that takes the full values."""
    name = name_of(operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return None
    if torch.Tag.pointwise in operator.tags or name in _ELEMENTWISE:
        return _elementwise(operator, arguments)
    if name.removesuffix("_backward") in _ELEMENTWISE_LOSSES:
        return _elementwise_loss(operator, arguments)
    return _along_dimensions(operator, arguments) if name in _ALONG_A_DIMENSION else None


def _elementwise(operator: OpOverload, arguments: Arguments) -> Any:
    layout = on_meta(operator, arguments)
    like = next(each for each in tensors_in(arguments) if isinstance(each, Deferred))
    stays = arguments.get("device") in (None, like.device) and not arguments.get("pin_memory")
    if not isinstance(layout, Tensor) or not stays or (dim := class_dim(tensors_in(arguments), layout.ndim)) is None:
        return None
    # The format is that of the full tensor, which `layout` has.
    arguments = {name: value for name, value in arguments.items() if name != "memory_format"}
    function, inputs = _on_rows(operator, arguments, layout.shape, dim)
    if operator is aten.clone.default:
        return _deferred(operator, arguments, layout, dim, like, inputs[0])
    node = Apply(_label(operator, arguments), function, inputs, _zero_rule(operator, arguments))
    return _deferred(operator, arguments, layout, dim, like, every_row(node))


def _deferred(operator: OpOverload, arguments: Arguments, layout: Tensor, dim: int, like: Deferred, rows: Rows) -> Any:
    if not is_mutating(operator):
        return like.of(layout, like.device, dim, rows)
    target = next(iter(arguments.values()))
    target.write(target.window(), rows)
    return target


def _elementwise_loss(operator: OpOverload, arguments: Arguments) -> Any:
    reduction = named_argument(operator, "reduction", (), arguments)
    if (each := _elementwise(operator, arguments | {"reduction": _NONE})) is None or reduction == _NONE:
        return each
    if name_of(operator).endswith("_backward"):
        return each / each.numel() if reduction == _MEAN else each
    return each.mean() if reduction == _MEAN else each.sum()


def _along_dimensions(operator: OpOverload, arguments: Arguments) -> Any:
    name, first = name_of(operator), next(iter(arguments.values()))
    operands = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    if name in _WITH_A_LIST_OF_CLASSES and isinstance(operands.pop("index"), Deferred):
        return None
    dim = class_dim([*operands.values()], first.ndim)
    if dim is None or (layouts := on_meta(operator, arguments)) is None:
        return None
    like = next(each for each in operands.values() if isinstance(each, Deferred))
    given = named_argument(operator, "dim", (), arguments)
    dims = {each % first.ndim for each in ([given] if isinstance(given, int) else given or range(first.ndim))}
    if dims != {dim} or "dim" not in argument_names(operator) or given is None:
        return _across_tokens(operator, arguments, dims, dim, layouts) if name in _IN_TWO_STAGES else None

    shape = first.shape
    if name in _WITH_AN_INDEX and without(index := arguments["index"].shape, dim) != without(shape, dim):
        return _on_fewer_tokens(name, arguments, index, dim, writes=is_mutating(operator))
    if any(each.ndim and without(each.shape, dim) != without(shape, dim) for each in operands.values()):
        return None
    on_rows = arguments | {"dim": 1 if isinstance(given, int) else [1]}
    function, inputs = _on_rows(operator, on_rows, shape, dim, [*operands])
    label, layouts = _label(operator, on_rows), tensors_in(layouts)
    if not all(each.numel() for each in layouts):
        return None
    columns = layouts[0].numel() // len(inputs[0].numbers)
    if columns > 1 and (columns * _SMALL > first.shape[dim] or is_mutating(operator)):
        functions = [lambda *rows, i=i: tensors_in(function(*rows))[i] for i in range(len(layouts))]
        nodes = [Apply(label, each, inputs, _zero_rule(operator, arguments)) for each in functions]
        pairs = zip(layouts, nodes, strict=True)
        results = [_deferred(operator, arguments, layout, dim, like, every_row(node)) for layout, node in pairs]
    elif name in ("gather", "argmax") or _is_vocabulary(like):
        with plainly(like.device):
            rows = _reduced(label, function, inputs, is_known=len(tensors_in(arguments)) == 1)
        results = [_shaped(each, layout, shape, dim) for each, layout in zip(rows, layouts, strict=True)]
        like.on_chunked()
    else:
        return None
    return tuple(results) if len(results) > 1 else results[0]


def _on_fewer_tokens(name: str, arguments: Arguments, index: Sequence[int], dim: int, *, writes: bool) -> Tensor:
    """Gathers or scatters with an index that has only the first of the tokens."""
    tokens = tuple(slice(None if each == dim else size) for each, size in enumerate(index))
    first, *others = arguments.items()
    rest = {key: value[tokens] if key == "src" else value for key, value in others}
    if name == "gather":
        return first[1][tokens].gather(**rest)
    result = first[1] if writes else first[1].clone()
    getattr(result[tokens], f"{name}_")(**rest)
    return result


def _reduced(label: str, function: Callable[..., Any], inputs: list[Rows], *, is_known: bool) -> list[Tensor]:
    """Returns the function's results for all rows. If `is_known`, `label` says all that the function does."""
    if not is_known:
        node: Node = Apply(label, function, inputs)
        rows, function = every_row(node), lambda values: values
    else:
        rows, node = inputs[0], inputs[0].node
        for head in node.heads:
            head.expect(node.signature, label, function)
    if label not in node.reductions:
        node.reductions[label] = Reduction.of(function, node.length)
    return node.reductions[label].results(rows)


def _shaped(rows: Tensor, layout: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    return rows.view(*without(shape, dim), -1).movedim(-1, dim).reshape(layout.shape).contiguous()


def _across_tokens(operator: OpOverload, arguments: Arguments, dims: set[int], dim: int, layout: Any) -> Any:
    name, (tensor, *others) = name_of(operator), tensors_in(arguments)
    assert isinstance(tensor, Deferred)
    if others or not isinstance(layout, Tensor) or not _is_vocabulary(tensor):
        return None
    is_sum = name in ("sum", "mean")
    dtype = torch.promote_types(layout.dtype, torch.float32) if layout.is_floating_point() else layout.dtype
    if dim in dims:
        first_stage = getattr(torch, _IN_TWO_STAGES[name])(tensor, dim, True, **{"dtype": dtype} if is_sum else {})
        return call(operator, arguments | {"self": first_stage}).to(layout.dtype)
    if name in _IN_PAIRS and len(dims) == 1 and (count := tensor.shape[min(dims)]) <= _SMALL:  # as for an ensemble
        result = reduce(_IN_PAIRS[name], tensor.to(dtype, copy=True).unbind(min(dims)))
        return (result / count if name == "mean" else result).to(layout.dtype).reshape(layout.shape)
    if not is_sum:
        return None
    kept = [1 if each in dims else size for each, size in enumerate(tensor.shape)]
    groups = torch.arange(layout.numel() // kept[dim], device=tensor.device).view(without(kept, dim))
    groups = groups.expand(without(tensor.shape, dim)).flatten()
    sums = torch.zeros(layout.numel() // kept[dim], kept[dim], dtype=dtype, device=tensor.device)
    with plainly(tensor.device):
        for positions, values in Pass(rows_of(tensor, tensor.shape, dim)).slices():
            sums.index_add_(0, groups[positions], values.to(dtype))
    tensor.on_chunked()
    sums = sums / (len(groups) // len(sums)) if name == "mean" else sums
    return _shaped(sums.to(layout.dtype), layout, kept, dim)


def _on_rows(
    operator: OpOverload, arguments: Arguments, shape: Sequence[int], dim: int, names: Sequence[str] = ()
) -> tuple[Callable[..., Any], list[Rows]]:
    """Returns the operator as a function of rows of the arguments `names`, or of all tensors, and those rows."""
    names = names or [name for name, value in arguments.items() if isinstance(value, Tensor)]
    inputs = [rows_of(arguments[name], shape, dim) for name in names]
    fixed = {name: None if name in names else _copied(value) for name, value in arguments.items()}
    writes = is_mutating(operator)

    def function(first: Tensor, *others: Tensor) -> Any:
        return call(operator, fixed | dict(zip(names, (first.clone() if writes else first, *others), strict=True)))

    return function, inputs


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _label(operator: OpOverload, arguments: Arguments) -> str:
    """Numbers with a fraction are left out, so that a temperature that changes leaves the label as it is."""
    is_elementwise = "dim" not in arguments
    left_out = (Tensor, float) if is_elementwise else Tensor
    return f"{operator}{ {name: value for name, value in arguments.items() if not isinstance(value, left_out)} }"


def _zero_rule(operator: OpOverload, arguments: Arguments) -> ZeroRule | None:
    name, (first, *others) = name_of(operator), arguments.values()
    is_linear = name.endswith(("_backward", "_backward_data")) or name in ("neg", "div", "_to_copy")
    is_cleared = name == "masked_fill" and not isinstance(others[-1], Tensor) and others[-1] == 0
    if isinstance(first, Tensor) and (is_linear or is_cleared):
        return "first"
    if name == "mul":
        return "any"
    is_sum = name == "scatter_add" or (name in ("add", "sub") and isinstance(others[0], Tensor))
    return "first and last" if is_sum else None


def _is_vocabulary(tensor: Deferred) -> bool:
    return all(head.is_vocabulary for head in tensor.heads)
