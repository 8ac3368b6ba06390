"""Bounds the memory that a kernel takes besides its results, which fake tensors do not show."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import OpOverload

aten = torch.ops.aten

# With the point-wise operators, these write straight to their results. Any other is taken to need a temporary.
_DIRECT = {
    *("mm", "addmm", "addmm_", "bmm", "baddbmm", "cat", "stack", "clone", "copy_", "_to_copy", "fill_", "zero_", "sum"),
    *("mean", "amax", "argmax", "max", "embedding", "embedding_dense_backward", "index", "index_select", "gather"),
    *("index_copy_", "scatter_add_", "slice_backward", "select_backward", "nll_loss_forward", "nll_loss_backward"),
    *("constant_pad_nd", "bernoulli_", "zeros", "ones", "full", "empty", "native_dropout", "native_dropout_backward"),
}
_ON_CONTIGUOUS = ("softmax", "layer_norm", "group_norm", "batch_norm", "attention")  # they copy any other input
_LSTM_KEPT, _LSTM_SCRATCH = 8, 7  # floats for each token and unit, as measured of oneDNN's


def workspace(operator: OpOverload, args: Sequence[Any], inputs: list[Tensor], results: list[Tensor]) -> int:
    name = operator.overloadpacket.__name__
    if name in _DIRECT or name.startswith("new_") or name.endswith("_like") or operator.namespace != "aten":
        return 0
    if torch.Tag.pointwise in operator.tags:  # a CPU converts each operand to the result's dtype first
        width = results[0].element_size() if results else 0
        return sum(tensor.numel() * width for tensor in inputs if tensor.element_size() < width)
    if name.startswith("convolution"):
        return _bytes(inputs + results) + _unfolded(name, args, results)
    if name.startswith("mkldnn_rnn_layer"):
        return _LSTM_SCRATCH * _tokens(args[0]) * max(args[0].shape[-1], args[2].shape[-1])
    if name in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):  # in evaluation
        heads, source = args[2 if "encoder" in name else 4], args[0]
        widest = max(len(tensor) for tensor in inputs if tensor.ndim == 2)
        return _tokens(source) * (2 * heads * source.shape[1] + 4 * source.shape[2] + widest)
    copies = _bytes([tensor for tensor in inputs if not tensor.is_contiguous()])
    if any(kind in name for kind in _ON_CONTIGUOUS):
        return 0 if "attention" in name else copies
    return max(copies, *(_bytes([tensor]) for tensor in inputs + results), 0)


def true_size(operator: OpOverload, args: Sequence[Any], result: Tensor) -> int:
    """Returns the bytes of a result. What an LSTM keeps for its backward pass is empty as a fake tensor."""
    if operator is aten.mkldnn_rnn_layer.default and result.dtype == torch.uint8 and args[-1]:
        features, units = args[0].shape[-1], args[2].shape[-1]
        return _LSTM_KEPT * _tokens(args[0]) * (max(features, units) + units)
    return result.untyped_storage().nbytes()


def is_generated(operator: OpOverload) -> bool:
    """Returns whether a CPU generates and caches machine code for each shape that this operator is called with."""
    return operator.overloadpacket.__name__.startswith(("convolution", "mkldnn_"))


def _unfolded(name: str, args: Sequence[Any], results: list[Tensor]) -> int:
    """In float64 a convolution is a product with all of its input's windows."""
    source, weight, output = (args[1], args[2], args[0]) if "backward" in name else (args[0], args[1], results[0])
    positions = output.numel() // max(output.shape[1], 1)
    return positions * source.shape[1] * weight.shape[2:].numel() * 8 if source.dtype == torch.float64 else 0


def _tokens(sequences: Tensor) -> int:
    """Returns the bytes of one feature of each."""
    return sequences.shape[:-1].numel() * sequences.element_size()


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
