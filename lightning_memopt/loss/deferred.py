"""Defines tensors whose values are not computed until something reads them.

Autograd treats them as any other tensor. Below it, an operator that a subclass can follow gives another deferred
tensor, and any other operator computes the values first.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from lightning_memopt._compat.torch import OpOverload, TensorWithoutData, as_ordinary_tensors, tensors_in

aten = torch.ops.aten

RESHAPES = {aten.view.default, aten._unsafe_view.default}
VIEWS = {
    aten.alias.default,
    aten.detach.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
}

# These read memory without an operator, or refuse a subclass.
_RAW_READS = {"data_ptr", "numpy", "tolist", "untyped_storage"}
_RAW_READS |= {"__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "__repr__"}


class _Value:
    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute: Callable[[], Tensor] | None = compute

    def get(self) -> Tensor:
        if self._compute:
            self._tensor, self._compute = self._compute(), None
        return self._tensor


class Family:
    """Groups a deferred tensor with those derived from it. They are computed together, so a write misses none."""

    def __init__(self, on_read: Callable[[str], None]) -> None:
        self.is_computed = False
        self._on_read = on_read
        self._values: weakref.WeakSet[_Value] = weakref.WeakSet()

    def add(self, compute: Callable[[], Tensor]) -> _Value:
        self._values.add(value := _Value(compute))
        return value

    def compute(self, reason: str) -> None:
        """Computes the values of the members that are alive and reports `reason`, unless there are none."""
        if not self.is_computed and (values := list(self._values)):
            with torch.no_grad():
                for value in values:
                    value.get()
            self.is_computed = True
            self._on_read(reason)


class Deferred(TensorWithoutData):
    """Stands for values not yet computed, which `meaning` describes in a subclass's own terms."""

    family: Family
    meaning: Any
    _value: _Value
    _has_data: bool

    @classmethod
    def of(
        cls, layout: Tensor, device: torch.device, family: Family, meaning: Any, compute: Callable[[], Tensor]
    ) -> Self:
        """Returns a deferred tensor with the shape, strides and dtype of the meta tensor `layout`."""
        tensor = cls.laid_out_as(layout, device)
        tensor.family, tensor.meaning, tensor._value, tensor._has_data = family, meaning, family.add(compute), False
        return tensor

    def follow(self, operator: OpOverload, args: Sequence[Any], result: Tensor) -> Any:
        """Returns the meaning of `operator(self, *args)`, laid out as `result`, or None if that needs the values."""
        raise NotImplementedError

    def reduced(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the result of `operator(self, *args)` if that is small and needs no more than a chunk at a time."""
        return None

    def can_follow(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if operator is aten._to_copy.default:
            stays = kwargs.get("device", self.device) == self.device and not kwargs.get("pin_memory")
            return stays and kwargs.get("dtype", self.dtype).is_floating_point
        is_copy = operator is aten.clone.default or factor_of(operator, args) is not None
        return is_copy or operator in RESHAPES or operator in VIEWS

    def _fill(self, reason: str) -> None:
        self.family.compute(reason)
        if not self._has_data:
            self.adopt_data(self._value.get())
            self._has_data = True

    def _derive(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> "Deferred | None":
        if self.family.is_computed or not self.can_follow(operator, args, kwargs):
            return None
        args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]  # the caller may write to them
        on_meta = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        layout = operator(self.on_meta(), *on_meta, **kwargs)
        if (meaning := self.follow(operator, args, layout)) is None:
            return None
        parent = self._value
        return self.of(layout, self.device, self.family, meaning, lambda: operator(parent.get(), *args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
            return result
        if isinstance(args[0], Deferred) and (result := args[0]._derive(operator, args[1:], kwargs)) is not None:
            return result
        is_waiting = isinstance(args[0], Deferred) and not args[0].family.is_computed
        if is_waiting and (result := args[0].reduced(operator, args[1:], kwargs)) is not None:
            return result
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, Deferred):
                tensor._fill(f"`{operator.overloadpacket.__name__}` needed them")
        with as_ordinary_tensors():
            return operator(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with cls.without_torch_function():
            if (name := getattr(function, "__name__", "")) in _RAW_READS:
                args[0].family.compute(f"`{name}` needed them")
                args = (args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach(), *args[1:])
            return function(*args, **kwargs or {})


def factor_of(operator: OpOverload, args: Sequence[Any]) -> float | None:
    """Returns the number that the operator multiplies its first argument by, if that is all it does."""
    if len(args) != 1 or not isinstance(args[0], int | float) or not args[0]:
        return None
    if operator in (aten.mul.Tensor, aten.mul.Scalar):
        return args[0]
    return 1 / args[0] if operator in (aten.div.Tensor, aten.div.Scalar) else None
