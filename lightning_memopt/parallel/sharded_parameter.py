"""Lets a Parameter act as the full weight while its own data is absent, or is only a shard.

The object stays the one that the user's code and the optimizer know. Only its class changes, and only for as long as it
is wrapped: what computes with it at full speed, such as a block's forward, sees an ordinary Parameter.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    TensorWithoutData,
    is_being_compiled,
    is_in_custom_backward,
    only_inlined,
    tensors_in,
)
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.parallel.layout import Layout
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import DerivedShards, Shard, placeholder
from lightning_memopt.parallel.sharded_tensor import ShardedTensor

_KEY = "_memopt_shards"  # those that wrap a Parameter, outermost first
_OVERRIDDEN = {"contiguous", "data_ptr", "is_contiguous", "numpy", "tolist", "untyped_storage"}  # by ShardedTensor
_VIEW_PROPERTIES = {"data", "H", "T", "imag", "mH", "mT", "real"}
# These concern the Parameter itself and not its values, as do all other properties but its shape.
_OWN_METHODS = {
    *("__hash__", "_has_compatible_shallow_copy_type", "backward", "element_size", "grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad"),
}


class WeightShard(Shard):
    """Backs a Parameter. A subclass says where the shard is, and what becomes of a gradient.

    A weight that both tensor parallelism and ZeRO cut has two, each wrapped by itself. Operators see the outer one.
    """

    is_local_in_backward = False  # whether a backward that has saved the Parameter expects its own data

    def __init__(
        self, weight: nn.Parameter, local: Tensor, layout: Layout, name: str, ranks: Ranks, copies: DerivedShards
    ) -> None:
        super().__init__(local, layout, name, ranks, copies)
        self.weight, self._own_class = weight, getattr(type(weight), "_own_class", type(weight))

    @property
    def is_wrapped(self) -> bool:
        return self in vars(self.weight).get(_KEY, ())

    @property
    def full(self) -> Tensor | None:
        return None if self.is_wrapped or (data := own_data(self.weight)).shape != self.layout.shape else data

    def wrap(self) -> None:
        """From now on the weight's own data is not what operators see."""
        self._set_shards([self, *self._others()])

    def unwrap(self) -> None:
        self._set_shards(self._others())

    def _others(self) -> list["WeightShard"]:
        return [shard for shard in vars(self.weight).get(_KEY, ()) if shard is not self]

    def _set_shards(self, shards: list["WeightShard"]) -> None:
        vars(self.weight)[_KEY] = sorted(shards, key=lambda shard: -len(shard.layout.cuts))
        self.weight.__class__ = _wrapper_subclass(self._own_class) if shards else self._own_class
        if not shards:
            del vars(self.weight)[_KEY]

    def drop_full(self, device: torch.device) -> None:
        """Wraps the weight and frees its data."""
        with torch.inference_mode(False):
            set_own_data(self.weight, placeholder(self.layout.shape, self.weight.dtype, device))
        self.wrap()

    def set_full(self, values: Tensor) -> None:
        self.unwrap()
        set_own_data(self.weight, values)

    def applied(self, function: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """Takes a call of `F.embedding` or `F.linear`, and returns its result if that needs no full weight."""
        return None

    def own_gradient(self, gradient: Tensor) -> Tensor:
        """Converts the gradient of the full weight into what the Parameter accumulates."""
        return gradient

    def shown_gradient(self, gradient: Tensor) -> Tensor:
        """Converts what the Parameter has accumulated into what `.grad` returns."""
        return gradient


def shard_of(weight: Any) -> WeightShard | None:
    """Returns None unless it is a wrapped Parameter."""
    return vars(weight)[_KEY][0] if isinstance(weight, _WrapperSubclass) else None


@contextmanager
def unwrapped(shards: Iterable[WeightShard | None]) -> Iterator[None]:
    wrapped = [shard for shard in shards if shard and shard.is_wrapped]
    for shard in wrapped:
        shard.unwrap()
    try:
        yield
    finally:
        for shard in wrapped:
            shard.wrap()


# These get past any wrapper.


def own_data(weight: Tensor) -> Tensor:
    with TensorWithoutData.without_torch_function():
        return weight.data


def set_own_data(weight: Tensor, values: Tensor) -> None:
    with TensorWithoutData.without_torch_function():
        weight.data = values


def own_grad(weight: Tensor) -> Tensor | None:
    with TensorWithoutData.without_torch_function():
        return weight.grad


def set_own_grad(weight: Tensor, gradient: Tensor | None) -> None:
    with TensorWithoutData.without_torch_function():
        weight.grad = gradient


@cache
def _wrapper_subclass(original: type) -> type[nn.Parameter]:
    return type(original)(f"Sharded{original.__name__}", (_WrapperSubclass, original), {"_own_class": original})


class _WrapperSubclass(nn.Parameter):
    """Is mixed into the class of a wrapped Parameter."""

    @classmethod
    @only_inlined
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})

    def full_tensor(self) -> Tensor:
        return vars(self)[_KEY][0].read()

    def to_local(self) -> Tensor:
        return vars(self)[_KEY][0].local

    def _ordinary(self) -> nn.Parameter:
        return nn.Parameter(self.full_tensor().clone(), self.requires_grad)

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return self._ordinary()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.detach()!r}"


@torch.compiler.disable
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if is_in_custom_backward():
        shards = filter(None, map(shard_of, tensors_in((args, kwargs))))
        if saved := [shard for shard in shards if shard.is_local_in_backward]:
            with unwrapped(saved):
                return function(*args, **kwargs)
    name = getattr(function, "__name__", "")
    if name in _OWN_METHODS or is_being_compiled():  # Dynamo's guards will see the Parameter's own data
        with TensorWithoutData.without_torch_function():
            return function(*args, **kwargs)
    if name in ("__get__", "__set__", "__delete__"):
        return _access(function, getattr(function.__self__, "__name__", ""), *args)
    if name in ("dim", "numel", "size"):
        return function(_on_meta(args[0]), *args[1:], **kwargs)
    matrix = shard_of(args[1]) if function in (F.embedding, F.linear) and len(args) > 1 else None
    if matrix and (result := matrix.applied(function, *args, **kwargs)) is not None:
        return result
    weights: dict[int, Tensor] = {}

    def substitute(value: Any) -> Any:
        if not (shard := shard_of(value)):
            return value
        tensor = _values(shard, differentiable=name != "detach")
        weights[id(tensor)] = value
        return tensor

    args, kwargs = mapped((tuple(args), kwargs), substitute)
    if not weights:  # it is in a container that is not searched
        with TensorWithoutData.without_torch_function():
            return function(*args, **kwargs)
    result = getattr(args[0], name)(*args[1:], **kwargs) if name in _OVERRIDDEN else function(*args, **kwargs)
    return weights.get(id(result), result)


def _access(function: Any, attribute: str, weight: nn.Parameter, *value: Any) -> Any:
    shard: WeightShard = vars(weight)[_KEY][0]
    if attribute in _VIEW_PROPERTIES:
        values = _values(shard, differentiable=attribute != "data")
        return setattr(values, attribute, *value) if value else getattr(values, attribute)
    if attribute in ("shape", "ndim", "nbytes"):
        return getattr(_on_meta(weight), attribute)
    if attribute == "grad" and value and value[0] is not None:
        value = (shard.own_gradient(value[0]),)
    with TensorWithoutData.without_torch_function():
        result = function(weight, *value)
    return shard.shown_gradient(result) if attribute == "grad" and result is not None else result


def _on_meta(weight: nn.Parameter) -> Tensor:
    return torch.empty(vars(weight)[_KEY][0].layout.shape, dtype=own_data(weight).dtype, device="meta")


def _values(shard: WeightShard, *, differentiable: bool) -> Tensor:
    with TensorWithoutData.without_torch_function():
        if differentiable and shard.weight.requires_grad and torch.is_grad_enabled():
            return _Use.apply(shard.weight, shard)
        return ShardedTensor(shard, shard.weight)


class _Use(torch.autograd.Function):
    """Links a computation on the full weight to the Parameter."""

    @staticmethod
    def forward(ctx: Any, weight: nn.Parameter, shard: WeightShard) -> Tensor:
        ctx.shard = shard
        return ShardedTensor(shard, weight, Tensor.detach)  # as a view, so that what is computed from it is full

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.shard.own_gradient(gradient), None
