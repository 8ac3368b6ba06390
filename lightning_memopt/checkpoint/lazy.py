"""A stored tensor as a `torch.Tensor`, for Lightning's dict, its hooks and `load_state_dict`."""

from typing import Any

from torch import Tensor

from lightning_memopt._compat.torch import TensorWithoutData
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor


class LazyTensor(TensorWithoutData):
    """Reads its values for each operator that needs them. Once written to, it keeps them."""

    stored: StoredTensor

    def __new__(cls, stored: StoredTensor) -> "LazyTensor":
        tensor = cls.described_by(stored.shape, stored.dtype)
        tensor.stored = stored
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stored.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.stored.read().clone()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        target = args[0] if args else None
        if isinstance(target, LazyTensor) and (operator.is_view or operator.overloadpacket.__name__.endswith("_")):
            target.stored = InMemory(target.stored.read())
        args, kwargs = mapped((tuple(args), kwargs or {}), materialized)
        return operator(*args, **kwargs)


def materialized(value: Any) -> Any:
    return value.stored.read() if isinstance(value, LazyTensor) else value


def as_stored(tensor: Tensor | StoredTensor) -> StoredTensor:
    if isinstance(tensor, LazyTensor):
        return tensor.stored
    return InMemory(tensor) if isinstance(tensor, Tensor) else tensor
