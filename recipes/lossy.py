"""Savings that change what is learned, and so are made only when asked for by name. They come from bitsandbytes."""

import importlib
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_memopt import MemOptError

FrozenDtype = Literal["bfloat16", "nf4"] | None

_NF4 = "model.frozen_dtype=nf4"
_BLOCK = 64  # weights that share a scale


def bitsandbytes(setting: str) -> Any:
    """Imports the library, which only `setting` needs."""
    try:
        return importlib.import_module("bitsandbytes")
    except ImportError as error:
        raise MemOptError(f"{setting} needs bitsandbytes ({error}). Run `pip install bitsandbytes`.") from error


def store_frozen(net: Any, dtype: FrozenDtype) -> None:
    """Converts the weights of a Hugging Face model that are not trained. The head and embeddings never get 4 bits."""
    if dtype == "nf4":
        head = [*net.get_output_embeddings().modules()]
        for parent in [each for each in net.modules() if list(each.children())]:  # a replaced layer is freed at once
            for name, layer in parent.named_children():
                if type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad and layer not in head:
                    setattr(parent, name, Linear4bit(layer))
    for weight in net.parameters():
        if dtype and weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.to(torch.bfloat16 if dtype == "bfloat16" else torch.float32)


class Linear4bit(nn.Module):
    """A frozen linear layer in QLoRA's NormalFloat4, at 4.5 bits a weight with its scales.

    The layer of bitsandbytes keeps its scales in an attribute of a Parameter subclass, where the planner cannot count
    them nor ZeRO shard them, and on some CPUs it repacks the weight during validation. Here both are plain Parameters.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        quantize = bitsandbytes(_NF4).functional.quantize_4bit
        self.is_conv1d, self.shape = isinstance(layer, Conv1D), layer.weight.shape
        weight = layer.weight.T if self.is_conv1d else layer.weight
        self.out_features, self.in_features = weight.shape
        packed = weight.new_empty(math.ceil(weight.numel() / 2), 1, dtype=torch.uint8)
        scales = weight.new_empty(math.ceil(weight.numel() / _BLOCK), dtype=torch.float32)
        # Quantizing takes several times the size of its input. So many rows are always whole blocks.
        for top in () if weight.is_meta else range(0, len(weight), _BLOCK):
            bits, state = quantize(weight[top : top + _BLOCK].float().contiguous(), blocksize=_BLOCK, quant_type="nf4")
            start = top * self.in_features
            packed[start // 2 :][: len(bits)] = bits
            scales[start // _BLOCK :][: len(state.absmax)] = state.absmax
        self.packed = nn.Parameter(packed, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        output = _Product.apply(input, self.packed, self.scales, (self.out_features, self.in_features))
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def expanded(self) -> Tensor:
        """Returns the weight that training sees, laid out as in the layer that this one replaced."""
        weight = _dequantized(self.packed, self.scales, (self.out_features, self.in_features))
        return weight.T if self.is_conv1d else weight


class _Product(torch.autograd.Function):
    """Multiplies by a 4-bit weight, which the backward pass expands again rather than keep it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, packed: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.shape = shape
        return nn.functional.linear(input, _dequantized(packed, scales, shape).to(input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        packed, scales = ctx.saved_tensors
        return gradient @ _dequantized(packed, scales, ctx.shape).to(gradient.dtype), None, None, None


def _dequantized(packed: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(packed, scales.float(), _BLOCK, "nf4", shape, torch.float32)
