"""Swaps calls in a graph from Dynamo for ones that compute the same and save less, before its backward is derived."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from lightning_memopt.engine.dropout_attention import attention_with_dropout


def fuse(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function":
            examples = fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("example_value"))
            node.target = fused(node.target, *examples)
    if module.graph.find_nodes(op="call_function", target=torch.tanh):
        _replace_gelu(module)
    module.recompile()


def fused(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What to call with these arguments in place of `function`."""
    if function is F.dropout and _applies(_suits_dropout, _dropout, args, kwargs):
        return _dropout
    if function is F.scaled_dot_product_attention and _applies(_suits_attention, attention_with_dropout, args, kwargs):
        return attention_with_dropout
    return function


def spells_out_gelu(module: nn.Module) -> bool:
    """Whether `fuse` would leave nothing of the module but one GELU."""
    if "gelu" not in type(module).__name__.lower() or [*module.parameters(), *module.children()]:
        return False
    try:
        traced = fx.symbolic_trace(module)
    except Exception:  # it does something that no spelling does
        return False
    return _replace_gelu(traced) and len(traced.graph.nodes) == 3


def _replace_gelu(module: fx.GraphModule) -> bool:
    matches = [fx.replace_pattern(module, spelling, _gelu) for spelling in _GELU_SPELLINGS]
    return any(matches)


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _applies(suits: Callable[..., bool], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return suits(**call.arguments)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """On a CPU PyTorch saves the mask as floats. This one is bytes, and needs only the size of `input`."""
    kept = torch.empty(input.shape, dtype=torch.bool, device=input.device).bernoulli_(1 - p)
    return input * (1 / (1 - p)) * kept


def _suits_dropout(input: Tensor, p: Any, training: Any, inplace: Any) -> bool:
    return _is_rate(p) and training is True and not inplace and _is_plain(input) and input.is_contiguous()


def _suits_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: Any, enable_gqa: bool, **_: Any
) -> bool:
    tensors = (query, key, value)
    shared = 1 if enable_gqa else 2  # dimensions, which PyTorch would also broadcast
    return (
        _is_rate(dropout_p)
        and not torch.is_autocast_enabled("cpu")
        and all(_is_plain(tensor) and tensor.ndim == 4 for tensor in tensors)
        and all(statically_known_true(sym_eq(tensor.shape[:shared], query.shape[:shared])) for tensor in tensors)
        and (attn_mask is None or not attn_mask.requires_grad)
    )


def _is_rate(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


def _is_plain(value: Any) -> bool:
    """CUDA has fused kernels for both, and in 16 bits the order of rounding matters."""
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in (torch.float32, torch.float64)


# GPT-2 and its descendants spell GELU out, which takes eight passes over memory and saves five tensors.
_GELU_SPELLINGS = (
    lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
    lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
)
