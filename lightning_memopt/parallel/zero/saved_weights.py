"""Keeps autograd from holding on to gathered weights, or to their 16-bit copies, until the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import base_of
from lightning_memopt.autograd.saved_tensors import outer_hooks, saving_with
from lightning_memopt.parallel.sharded_parameter import own_data


class WeightSource(Protocol):
    def viewed_by(self, tensor: Tensor) -> nn.Parameter | None:
        """Returns the gathered weight in whose memory `tensor` lies."""

    def running(self) -> Iterable[nn.Parameter]:
        """Returns the weights of the module that is computing."""

    def fetch(self, weight: nn.Parameter) -> Tensor:
        """Returns the full weight, with the strides that it had."""


@contextmanager
def saving_weights_by_reference(source: WeightSource) -> Iterator[None]:
    """A linear layer saves a view of its weight or of autocast's copy. The backward pass makes those anew."""
    pack_other, unpack_other = outer_hooks()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return lambda: tensor
        shape, strides, offset, dtype = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        # A view as complex numbers, or a conjugate, is more than strides. It keeps the weight, which is seldom large.
        is_strided = not (tensor.is_conj() or tensor.is_neg())
        if is_strided and (viewed := source.viewed_by(tensor)) is not None and viewed.dtype == dtype:
            offset -= own_data(viewed).storage_offset()
            return lambda: (full := source.fetch(viewed)).as_strided(shape, strides, full.storage_offset() + offset)
        if (cast := _cast_weight(tensor, source)) is not None:
            return lambda: source.fetch(cast).to(dtype).as_strided(shape, strides, offset)
        return partial(unpack_other, pack_other(tensor))

    # Autocast's cache would hold a copy of each weight until the end of the step. An autocast inherits this setting.
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with saving_with(pack, lambda unpack: unpack()):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _cast_weight(tensor: Tensor, source: WeightSource) -> nn.Parameter | None:
    """Returns the weight of whose 16-bit copy `tensor` is a view."""
    if type(tensor) is not Tensor or tensor.dtype.itemsize != 2:
        return None
    copy = base_of(tensor)
    if (node := copy.grad_fn) is not None:
        weight: Any = getattr(node.next_functions[0][0], "variable", None) if node.name() == "ToCopyBackward0" else None
        is_copy = type(weight) is nn.Parameter and (weight.stride(), weight.device) == (copy.stride(), copy.device)
        return weight if is_copy else None
    # Nothing records where a frozen weight's copy came from, or one that a captured graph made. So compare values.
    values = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // 2], [1], 0)
    for weight in source.running():
        is_alike = weight.ndim > 1 and weight.shape in (copy.shape, copy.shape[::-1]) and weight.is_contiguous()
        if (
            is_alike
            and weight.dtype != values.dtype
            and torch.equal(weight.detach().flatten().to(values.dtype), values)
        ):
            return weight
    return None
