"""A tensor that acts as the full one, although each rank holds only a shard of it.

An element-wise operator runs on the shards. Any other gathers its operands, and writes back what it changed. A DTensor
would do much the same, but it cannot give a whole tensor to one rank, and a rank that gathers one alone hangs.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt._compat.torch import (
    OpOverload,
    TensorWithoutData,
    as_ordinary_tensors,
    tensors_in,
    written_arguments,
)
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.shard import Shard, placeholder

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]

_ALSO_ELEMENTWISE = {"_to_copy", "clone", "copy", "fill", "zero", "empty_like", "full_like", "ones_like", "zeros_like"}


class ShardedTensor(TensorWithoutData):
    shard: Shard
    view_of_full: View | None  # None if this is the tensor itself
    full_dtype: torch.dtype

    def __new__(cls, shard: Shard, like: Tensor, view: View | None = None) -> "ShardedTensor":
        """`like` gives the dtype and the device of the full tensor."""
        with torch.inference_mode(False), as_ordinary_tensors():  # a view of an ordinary tensor must be ordinary too
            full = placeholder(shard.layout.shape, like.dtype, like.device) if shard.full is None else shard.full
            if view:
                sample = view(torch.empty(shard.layout.shape, dtype=like.dtype, device="meta"))
                full = placeholder(sample.shape, sample.dtype, like.device)
            tensor = cls.backed_by(
                full if full.device == like.device else placeholder(full.shape, full.dtype, like.device)
            )
        tensor.shard, tensor.view_of_full, tensor.full_dtype = shard, view, like.dtype
        if not view:
            shard.tensors[id(tensor)] = tensor
        return tensor

    def full_tensor(self) -> Tensor:
        """Returns an ordinary tensor. Every rank must call it."""
        full = self.shard.read().to(self.device)
        return self.view_of_full(full.contiguous()) if self.view_of_full else full

    def to_local(self) -> Tensor:
        """Returns the elements that this rank holds."""
        return self.shard.local

    # What follows does not go through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ConfigurationError(
                f"{self.shard.name} is sharded as {self.dtype} of shape {list(self.shape)}, and cannot become "
                f"{value.dtype} of shape {list(value.shape)}. Change it before `fit`, or in `setup`."
            )
        self.detach().copy_(value.detach())

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return True  # unlike its placeholder

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def untyped_storage(self) -> Any:
        """Returns that of this rank's elements, for code that measures memory."""
        return (self.to_local() if self.shard.full is None else self.shard.full).untyped_storage()

    def data_ptr(self) -> int:
        if self.shard.full is None:
            raise ConfigurationError(
                f"{self.shard.name} is sharded, so no rank has its memory, which `save_pretrained`, safetensors and "
                "extensions need. Use them inside `trainer.strategy.gathered_weights()`, which all ranks must enter."
            )
        return self.full_tensor().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.shard.name}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs, name = tuple(args), kwargs or {}, operator.overloadpacket.__name__
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # where autograd is off
            return result
        if operator.is_view and isinstance(args[0], ShardedTensor):
            return _view(operator, args, kwargs)
        if name in ("linalg_vector_norm", "_foreach_norm") and (result := _norms(name, *args, **kwargs)) is not None:
            return result
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(operator, *args)
        if name.startswith("_foreach_") and isinstance(args[0], list) and len(args[0]) > 1 and "out" not in kwargs:
            return _one_by_one(operator, args, kwargs)
        written = written_arguments(operator, args, kwargs)
        if _is_elementwise(operator) and (leader := _leader(tensors_in((args, kwargs)), written)) is not None:
            return _on_shards(operator, args, kwargs, leader, is_in_place=bool(written))
        return _on_full_tensors(operator, args, kwargs, written)


def local_of(tensor: Tensor) -> Tensor:
    """Returns what this rank holds of a tensor that may be sharded."""
    return tensor.to_local() if isinstance(tensor, ShardedTensor) else tensor


def on_first_rank(tensor: Tensor) -> Tensor:
    """Returns the full tensor on rank 0, and perhaps a meta tensor on the others. Every rank must call it."""
    if is_sharded(tensor):
        return tensor.shard.layout.on_first_rank(tensor.shard.local)
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def with_full_tensors(value: Any, gather: Callable[[ShardedTensor], Tensor] = ShardedTensor.full_tensor) -> Any:
    """Replaces the sharded tensors in nested dicts, lists and tuples. A container without any stays the same object."""
    if isinstance(value, ShardedTensor):
        return gather(value)
    if isinstance(value, dict):
        changed = {key: new for key, item in value.items() if (new := with_full_tensors(item, gather)) is not item}
        if changed:
            value = copy.copy(value)
            value.update(changed)
    elif type(value) in (list, tuple):
        items = [with_full_tensors(item, gather) for item in value]
        value = value if all(new is item for new, item in zip(items, value, strict=True)) else type(value)(items)
    return value


def is_sharded(tensor: Any) -> TypeGuard[ShardedTensor]:
    """Tells whether operators can run on this rank's shard of it."""
    if not isinstance(tensor, ShardedTensor) or tensor.view_of_full:
        return False
    return tensor.shard.full is None and tensor.shard.computes_locally


@cache
def _is_elementwise(operator: OpOverload) -> bool:
    name = operator.overloadpacket.__name__
    stem = name.removeprefix("_foreach_").removesuffix("_")
    if stem in _ALSO_ELEMENTWISE or torch.Tag.pointwise in operator.tags:
        return torch.Tag.nondeterministic_seeded not in operator.tags
    # In-place and foreach variants often lack the tag. `max` and `min` are reductions as well.
    packet = getattr(aten, stem, None) if stem != name and stem not in ("max", "min") else None
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _leader(tensors: list[Tensor], written: list[Tensor]) -> Any:
    """Returns the operand whose layout the result can have, or None if the result must be full."""
    if written:
        return written[0] if len(written) == 1 and is_sharded(written[0]) else None
    first, *others = [tensor for tensor in tensors if tensor.ndim or isinstance(tensor, ShardedTensor)]
    return first if is_sharded(first) and all(_is_laid_out_as(other, first) for other in others) else None


def _is_laid_out_as(tensor: Any, other: Any) -> bool:
    return is_sharded(tensor) and tensor.shard.layout == other.shard.layout


def _on_shards(operator: Any, args: Any, kwargs: dict[str, Any], leader: ShardedTensor, *, is_in_place: bool) -> Any:
    shard = leader.shard
    device = kwargs.get("device") or leader.device
    if device.type == "meta":
        return torch.empty(leader.shape, dtype=kwargs.get("dtype") or leader.dtype, device=device)

    def local(value: Any) -> Any:
        if _is_laid_out_as(value, leader):
            return value.shard.local.to(shard.local.device)
        value = value.full_tensor() if isinstance(value, ShardedTensor) else value
        if isinstance(value, Tensor) and (value.ndim or not leader.ndim):
            value = shard.cut(value if value.shape == leader.shape else value.expand(leader.shape))
        return value.to(shard.local.device) if isinstance(value, Tensor) and (value.ndim or value.is_cuda) else value

    args, kwargs = mapped((args, {key: value for key, value in kwargs.items() if key != "memory_format"}), local)
    result = operator(*args, **kwargs)
    if is_in_place:
        shard.note_change()
        return None if result is None else leader
    return mapped(result, lambda own: ShardedTensor(shard.derived(own), own.new_empty(0, device=device)))


def _on_full_tensors(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    changed = dict.fromkeys(tensor.shard for tensor in written if isinstance(tensor, ShardedTensor))
    fulls: dict[Shard, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def full(value: Any) -> Any:
        if not isinstance(value, ShardedTensor):
            return value
        if value.shard not in fulls:
            fulls[value.shard] = value.shard.read(to_write=value.shard in changed).to(value.device).contiguous()
        values = value.view_of_full(fulls[value.shard]) if value.view_of_full else fulls[value.shard]
        originals[id(values)] = value
        return values

    args, kwargs = mapped((args, kwargs), full)
    result = operator(*args, **kwargs)
    for shard in changed:
        shard.write(fulls[shard])
    return mapped(result, lambda value: originals.get(id(value), value))


def _view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view stays lazy, so that a write through it reaches the shard."""
    base, *rest = args
    earlier, like = base.view_of_full, torch.empty(0, dtype=base.full_dtype, device=base.device)
    if earlier is None and operator.overloadpacket in (aten.detach, aten.alias):
        return ShardedTensor(base.shard, like)
    if operator is aten._reshape_alias.default:  # its strides were derived from the placeholder's
        operator, rest = aten.reshape.default, rest[:1]

    def view(full: Tensor) -> Any:
        return operator(earlier(full) if earlier else full, *rest, **kwargs)

    sample = view(like.new_empty(base.shard.layout.shape, device="meta"))
    if isinstance(sample, Tensor):
        return ShardedTensor(base.shard, like, view)

    def one_of_them(index: int, full: Tensor) -> Tensor:
        return view(full)[index]

    return [ShardedTensor(base.shard, like, partial(one_of_them, index)) for index in range(len(sample))]


def _one_by_one(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Splits a foreach operator, so that no more than one tensor is full at a time."""
    has_tensor_of_scalars = operator.overloadpacket.__name__.startswith("_foreach_addc") and isinstance(
        args[-1], Tensor
    )

    def arguments(index: int) -> list[Any]:
        each = [value[index : index + 1] if isinstance(value, list) else value for value in args]
        return [*each[:-1], args[-1][index : index + 1]] if has_tensor_of_scalars else each

    results = [operator(*arguments(index), **kwargs) for index in range(len(args[0]))]
    return None if results[0] is None else [tensor for [tensor] in results]


def _norms(name: str, tensors: Any, order: Any = 2, *options: Any, dtype: Any = None) -> Any:
    """Combines the shards' norms, and returns None where that cannot be done."""
    members = tensors if name == "_foreach_norm" else [tensors]
    if any(options) or order <= 0 or not all(map(is_sharded, members)):
        return None
    if len({(tensor.shard.layout.groups, tensor.dtype) for tensor in members}) > 1:
        return None
    shard = members[0].shard
    shard.require_ranks("The norm of")
    dtype = dtype or members[0].dtype
    precise = torch.promote_types(dtype, torch.float32)
    shards = [
        tensor.shard.local if tensor.shard.local.numel() else tensor.shard.local.new_zeros(1) for tensor in members
    ]
    norms = torch.stack([torch.linalg.vector_norm(local, order, dtype=precise).cpu() for local in shards])
    for group in shard.layout.groups:
        everyones = [norms.to(group.host_device, copy=True) for _ in group.members]
        dist.all_gather(everyones, norms.to(group.host_device), group.host_group)
        norms = torch.linalg.vector_norm(torch.stack(everyones), order, dim=0)
    norms = norms.to(members[0].device, dtype)
    return [norm.clone() for norm in norms] if name == "_foreach_norm" else norms[0].clone()


def _unscale(operator: Any, gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Lets a loss scaler see an overflow on any rank."""
    shards = [gradient.shard for gradient in gradients if isinstance(gradient, ShardedTensor)]
    by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        local = gradient.shard.local if isinstance(gradient, ShardedTensor) else gradient
        by_device.setdefault(local.device, []).append(local)
    for device, members in by_device.items():  # offloaded ones are on the host
        operator(members, found := found_inf.to(device, copy=True), inverse_scale.to(device))
        found_inf.copy_(found)
    for group in dict.fromkeys(group for shard in shards for group in shard.layout.groups):
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group.process_group)
