"""Keeps a mapped checkpoint from counting against a memory budget once it has been read."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import storage_id, tensors_in
from lightning_memopt._native import page_out

_READING = (Tensor.copy_, Tensor.clone, Tensor.to, Tensor.__deepcopy__)


class PagingOut(TorchFunctionMode):
    """Within this mode, a tensor of `mapped` gives up its pages after each copy that is made of it."""

    def __init__(self, mapped: Any) -> None:
        super().__init__()
        self._storages = {storage_id(each) for each in tensors_in(mapped) if type(each) is Tensor and each.is_cpu}

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in args if function in _READING else ():
            if type(tensor) is Tensor and (address := storage_id(tensor)) and address in self._storages:
                page_out(address, tensor.untyped_storage().nbytes())
        return result
