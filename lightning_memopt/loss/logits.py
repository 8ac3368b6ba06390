"""Defines the tensor that a head returns, and all that are derived from it, their gradients included.

Autograd treats them as any other tensor, so the graph is the ordinary one and every hook on the way fires. Below
autograd, an operator that treats tokens one by one is recorded or run in chunks. Any other computes the values first.
"""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from lightning_memopt._compat.torch import (
    FakeTensor,
    OpOverload,
    argument_names,
    as_ordinary_tensors,
    is_mutating,
    is_within_function_transform,
    next_autograd_node,
    only_inlined,
    tensors_in,
    written_arguments,
)
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint, outer_hooks, saving_with
from lightning_memopt.loss import cross_entropy
from lightning_memopt.loss.backward import Shapes, defer_gradients
from lightning_memopt.loss.deferred import Deferred, Window, constant
from lightning_memopt.loss.evaluation import plainly
from lightning_memopt.loss.head import SMALLEST_ROWS, Head
from lightning_memopt.loss.indexing import indexing
from lightning_memopt.loss.projection import project
from lightning_memopt.loss.rowwise import call, name_of, rowwise

aten = torch.ops.aten

ORDINARY = (Tensor, nn.Parameter, FakeTensor)  # the planner traces the loss too

# These read memory without an operator, or refuse a subclass.
_RAW_READS = {
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "share_memory_", "numpy"),
    *("__array__", "__cuda_array_interface__", "__deepcopy__", "__dlpack__", "__reduce_ex__"),
}
_NO_MEMORY = re.compile("Cannot access data pointer of Tensor|its data is not allocated yet|an invalid python storage")
_NATIVE_READ = (
    "If native code read the memory of logits or of their gradient: `chunked_loss` computes those only for PyTorch's "
    "operators. Set chunked_loss=False, or call `data_ptr()` on the tensor first."
)
_COPYING_READS = {"tolist", "__repr__"}
_SOFTMAXES = {"_softmax", "_log_softmax", "logsumexp"}
_LOSSES = {F.cross_entropy: cross_entropy.cross_entropy, F.nll_loss: cross_entropy.nll_loss}

_shapes: ContextVar[Shapes | None] = ContextVar("shapes", default=None)


class Logits(Deferred):
    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with cls.without_torch_function():
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves us that
                return result
            own = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Logits)]
            for tensor in own if name_of(operator) in _SOFTMAXES else ():
                for head in tensor.heads:
                    head.is_vocabulary = True
            if any(tensor.memory.values is None for tensor in own):
                with plainly(own[0].device):
                    if (result := _deferring(operator, args, kwargs, own)) is not None:
                        return result
            for tensor in own:
                tensor.fill(f"`{operator.overloadpacket.__name__}` needed them")
            with as_ordinary_tensors():
                return operator(*args, **kwargs)

    @classmethod
    @only_inlined
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with cls.without_torch_function():
            if (name := getattr(function, "__name__", "")) == "__get__":
                if function.__self__ is not Tensor.__cuda_array_interface__:
                    return function(*args)
                name = "__cuda_array_interface__"
            return _call(function, name, args, kwargs or {})


def explain_native_read(error: BaseException) -> None:
    """PyTorch tells a subclass nothing when C++ asks for its memory, and its own error blames `torch.compile`."""
    if type(error) is RuntimeError and _NO_MEMORY.search(message := str(error)) and _NATIVE_READ not in message:
        error.args = (f"{message}\n{_NATIVE_READ}",)


@torch.compiler.disable
def _call(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in _COPYING_READS and (window := args[0].window()) and _is_small(args[0], window):
        return function(args[0].copy_of_values(window), *args[1:], **kwargs)
    if name in _RAW_READS or name in _COPYING_READS:
        args[0].compute(f"`{name}` needed them")
        args = (args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach(), *args[1:])
    own = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Logits)]
    if is_within_checkpoint() or is_within_function_transform():  # a replay must save the same tensors
        for tensor in own:
            tensor.compute("`torch.utils.checkpoint` or `torch.func` needed them")
    if all(tensor.memory.values is not None for tensor in own):
        return function(*args, **kwargs)
    if not torch.is_grad_enabled() or name in ("backward", "grad"):
        return _run(function, args, kwargs)
    shapes = Shapes(Logits)
    first_node, token = next_autograd_node(), _shapes.set(shapes)
    try:
        pack, unpack = outer_hooks()
        with saving_with(partial(_pack, pack, unpack), lambda packed: packed()):
            result = _run(function, args, kwargs)
    finally:
        _shapes.reset(token)
    defer_gradients(tensors_in((result, own)), first_node, shapes)
    return result


def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    loss = _LOSSES[function](*args, **kwargs) if function in _LOSSES else None
    return function(*args, **kwargs) if loss is None else loss


def _pack(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd saves the expression and not the tensor, which is therefore alive only if the user keeps it."""
    if not isinstance(tensor, Logits):
        return partial(unpack, pack(tensor))
    with tensor.without_torch_function():
        if tensor.memory.values is not None:
            return partial(unpack, pack(tensor.detach()))
        return partial(Logits.over, replace(tensor.memory), tensor.on_meta(), tensor.device)


def _deferring(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], own: list[Logits]) -> Any:
    """Returns the operator's result, or None if that takes the full values."""
    first, written = args[0], written_arguments(operator, args, kwargs)
    if (shapes := _shapes.get()) is not None:
        shapes.add(own)
    if torch.Tag.inplace_view in operator.tags or any(each is not first for each in written):
        return None
    if written and not (isinstance(first, Logits) and first.window()):
        return _on_copies(operator, args, kwargs, own) if type(first) in ORDINARY else None
    if (operator.is_view or operator is aten._unsafe_view.default) and own[0] is first:
        return _views(operator, first, args[1:], kwargs)
    if any(type(each) not in (*ORDINARY, Logits) or each.layout != torch.strided for each in tensors_in(args)):
        return None

    def values_of(value: Any) -> Any:
        if not isinstance(value, Logits) or (written and value is first):
            return value
        if value.memory.values is not None or not value.numel():
            return value.detach() if value.numel() else torch.empty(value.shape, dtype=value.dtype, device=value.device)
        window = value.window()
        return value.copy_of_values(window) if window and window.dim is None else value

    arguments: Any = fx.node.map_aggregate(dict(zip(argument_names(operator), args, strict=False), **kwargs), values_of)
    if not any(isinstance(each, Logits) for each in tensors_in(arguments)):
        return call(operator, arguments)
    if not (written and first.window().dim is None):
        for rule in (rowwise, indexing):
            if (result := rule(operator, arguments)) is not None:
                return result
    return _on_copies(operator, args, kwargs, own)


def _views(operator: OpOverload, base: Logits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    layouts = operator(base.on_meta(), *args, **kwargs)
    if any(layout.dtype != base.dtype for layout in tensors_in(layouts)):
        return None
    views = [Logits.over(base.memory, layout, base.device) for layout in tensors_in(layouts)]
    return views[0] if isinstance(layouts, Tensor) else views


def _is_small(tensor: Logits, window: Window) -> bool:
    return window.dim is None or tensor.numel() <= SMALLEST_ROWS * tensor.memory.classes


def _on_copies(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], own: list[Logits]) -> Any:
    """Runs any operator on a few tokens or classes, such as the last token of each sequence."""
    windows = [window for tensor in own if (window := tensor.window()) and _is_small(tensor, window)]
    if operator.is_view or len(windows) < len(own):
        return None
    copies = {id(tensor): tensor.copy_of_values(window) for tensor, window in zip(own, windows, strict=True)}
    plain: Any = fx.node.map_aggregate((args, kwargs), lambda value: copies.get(id(value), value))
    result = operator(*plain[0], **plain[1])
    if not (is_mutating(operator) and args[0] is own[0]):
        return result
    values, window = copies[id(own[0])], windows[0]
    values, dim = (values[..., None], values.ndim) if window.dim is None else (values, window.dim)
    own[0].write(window, constant(values, values.shape, dim))
    return own[0]


def linear(head: Head, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Takes the place of `F.linear` in a head."""
    head.on_call()
    like = torch.empty(weight.shape, dtype=weight.dtype, device="meta") if head.shard_of(weight) else weight
    if not _are_ordinary(input, like, bias):
        head.on_read("the head got nested, quantized or transformed tensors", quietly=True)
    elif head.defers(input.shape[:-1].numel(), weight):
        return project(input, weight, bias, head, Logits)
    elif head.needs_same_graph and not is_within_checkpoint():
        return project(input, weight, bias, None, Logits)
    return F.linear(input, weight, bias)


def _are_ordinary(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Returns whether these are plain dense tensors that `F.linear` would accept."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    return (
        all(type(tensor) in ORDINARY and tensor.layout == torch.strided for tensor in tensors)
        and not (input.is_nested or is_within_function_transform())
        and weight.ndim == 2
        and weight.is_floating_point()
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and (len({tensor.dtype for tensor in tensors}) == 1 or torch.is_autocast_enabled(input.device.type))
    )
