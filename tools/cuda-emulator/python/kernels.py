"""The CUDA kernels that a CPU has no counterpart of. They compute on the host: only results take device memory."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_KERNELS: dict[str, Callable[..., Any]] = {}


def register(operators: ctypes.CDLL) -> None:
    global _library
    operators.emulator_begin_kernel.restype = ctypes.c_void_p
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in _KERNELS.items():
            _library.impl(name, functools.partial(_launch, operators, kernel), "CUDA")
        for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):  # these only answer whether that library applies
            for overload in (name, f"{name}.Tensor"):
                _library.impl(overload, lambda *_: False, "CUDA")


def _launch(operators: ctypes.CDLL, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim()}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    (device,) = devices
    launch = operators.emulator_begin_kernel()
    try:
        with torch.autocast("cpu", enabled=False), torch.cuda.device(device), torch._C.DisableTorchFunction():
            results = kernel(*tree_map_only(Tensor, _on_host, args), **tree_map_only(Tensor, _on_host, kwargs))
            return tree_map_only(Tensor, functools.partial(_on_device, device), results)
    finally:
        operators.emulator_end_kernel(ctypes.c_void_p(launch))


def _on_host(tensor: Tensor) -> Tensor:
    """The same bytes as a CPU tensor."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(device: torch.device, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.int64 and not tensor.dim():  # Attention's seed and offset stay on the host.
        return tensor
    result = torch.empty_like(tensor, device=device)
    _on_host(result).copy_(tensor)
    return result


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    _KERNELS[function.__name__] = function
    return function


def _draw_seed(dropout: float) -> int:
    if not dropout:
        return 0
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % 2**62


def _weights(query, key, bias, dropout, is_causal, scale, seed):
    """Gives attention's weights, their log-sum-exp and the dropout's factors, in float32."""
    scores = query.float() @ _for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    factors = 1.0
    if dropout:
        factors = (torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= dropout) / (1 - dropout)
    return torch._safe_softmax(scores, -1), scores.logsumexp(-1), factors


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _by_token(tensor: Tensor, like: Tensor) -> Tensor:
    """Fused attention lays its results out as batch, token, head."""
    return tensor.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attend(query, key, value, bias, dropout, is_causal, scale, seed):
    weights, log_sum_exp, factors = _weights(query, key, bias, dropout, is_causal, scale, seed)
    return _by_token(weights * factors @ _for_each_head(value, query), query), log_sum_exp


def _attend_backward(gradient, query, key, value, bias, dropout, is_causal, scale, seed):
    weights, _, factors = _weights(query, key, bias, dropout, is_causal, scale, seed)
    of_weights = gradient.float() @ _for_each_head(value, query).mT * factors
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scaled = of_scores * (scale or query.shape[-1] ** -0.5)
    of_key, of_value = scaled.mT @ query.float(), (weights * factors).mT @ gradient.float()
    of_key, of_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))
    return *(_by_token(each, query) for each in (scaled @ _for_each_head(key, query), of_key, of_value)), of_scores


@_kernel
def _scaled_dot_product_flash_attention(
    query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None
):
    seed = _draw_seed(dropout_p)
    output, log_sum_exp = _attend(query, key, value, None, dropout_p, is_causal, scale, seed)
    state, unused = torch.tensor([seed, 0], dtype=torch.uint64), torch.tensor(0, dtype=torch.uint64)
    return output, log_sum_exp, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


@_kernel
def _scaled_dot_product_flash_attention_backward(
    gradient,
    query,
    key,
    value,
    output,
    log_sum_exp,
    starts_q,
    starts_k,
    most_q,
    most_k,
    dropout_p,
    is_causal,
    state,
    unused,
    *,
    scale=None,
):
    return _attend_backward(gradient, query, key, value, None, dropout_p, is_causal, scale, state.tolist()[0])[:3]


@_kernel
def _scaled_dot_product_efficient_attention(
    query, key, value, bias, needs_log_sum_exp, dropout_p=0.0, is_causal=False, *, scale=None
):
    seed = _draw_seed(dropout_p)
    output, log_sum_exp = _attend(query, key, value, bias, dropout_p, is_causal, scale, seed)
    padded = (
        torch.nn.functional.pad(log_sum_exp, (0, -query.shape[2] % 32)) if needs_log_sum_exp else log_sum_exp[..., :0]
    )
    return output, padded, torch.tensor(seed), torch.tensor(0)


@_kernel
def _scaled_dot_product_efficient_attention_backward(
    gradient,
    query,
    key,
    value,
    bias,
    output,
    log_sum_exp,
    seed,
    offset,
    dropout_p,
    wanted,
    is_causal=False,
    *,
    scale=None,
):
    *gradients, of_bias = _attend_backward(gradient, query, key, value, bias, dropout_p, is_causal, scale, int(seed))
    return *gradients, of_bias.to(bias.dtype) if bias is not None and wanted[3] else None


@_kernel
def _fused_rms_norm(inputs, shape, weight, eps):
    dimensions = tuple(range(-len(shape), 0))
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    scale = (
        wide.square().mean(dimensions, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)
    ).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(inputs.dtype), scale


@_kernel
def _fused_rms_norm_backward(*args):
    return torch._decomp.decomposition_table[torch.ops.aten._fused_rms_norm_backward.default](*args)


@_kernel
def _thnn_fused_lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = of_input + of_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    write, keep, new, show = gates.chunk(4, 1)
    write, keep, new, show = write.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cell + write * new
    return show * cell.tanh(), cell, torch.cat([write, keep, new, show], 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(of_hidden, of_cell, old_cell, cell, gates, has_bias):
    write, keep, new, show = gates.chunk(4, 1)
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    of_cell = of_hidden * show * (1 - cell.tanh() ** 2) + (0 if of_cell is None else of_cell)
    parts = [
        of_cell * new * write * (1 - write),
        of_cell * old_cell * keep * (1 - keep),
        of_cell * write * (1 - new**2),
        of_hidden * cell.tanh() * show * (1 - show),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None


@_kernel
def _thnn_fused_gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    reset, keep = (reset + hidden_reset).sigmoid(), (keep + hidden_keep).sigmoid()
    new = (new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


@_kernel
def _thnn_fused_gru_cell_backward(gradient, saved, has_bias):
    reset, keep, new, hidden, hidden_new = saved.chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new**2)
    shared = [of_new * hidden_new * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    of_input, of_hidden = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_input, of_hidden, gradient * keep, *((of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None))


def _by_channel(tensor: Tensor) -> Tensor:
    return tensor.float().transpose(0, 1).flatten(1)


def _along_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.float().view(-1, *[1] * (like.dim() - 2))


@_kernel
def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(_by_channel(inputs), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(inputs, means, scales, running_mean, running_variance, momentum, eps, counts):
    total, shares = counts.sum(), counts.float()[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((scales**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(inputs, weight, bias, mean, scale, eps):
    result = (inputs - _along_channels(mean, inputs)) * _along_channels(
        scale if weight is None else scale * weight, inputs
    )
    return (result if bias is None else result + _along_channels(bias, inputs)).to(inputs.dtype)


@_kernel
def batch_norm_backward_reduce(gradient, inputs, mean, scale, weight, *wanted):
    total, centred = (
        _by_channel(gradient).sum(1),
        (_by_channel(gradient) * (_by_channel(inputs) - mean[:, None])).sum(1),
    )
    return (
        total,
        centred,
        *((None, None) if weight is None else ((centred * scale).to(weight.dtype), total.to(weight.dtype))),
    )


@_kernel
def batch_norm_backward_elemt(gradient, inputs, mean, scale, weight, total, centred, counts):
    shift, slope, factor = (
        total / counts.sum(),
        scale**2 * centred / counts.sum(),
        scale if weight is None else scale * weight,
    )
    mean, shift, slope, factor = (_along_channels(each, inputs) for each in (mean, shift, slope, factor))
    return ((gradient - shift - (inputs - mean) * slope) * factor).to(inputs.dtype)


@_kernel
def histc(values, bins=100, min=0, max=0):
    """A GPU also counts integers, as the routers of experts do."""
    return torch.histc(values if values.is_floating_point() else values.double(), bins, min, max).to(values.dtype)
