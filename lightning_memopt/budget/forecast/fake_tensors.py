"""Gives a model fake tensors for weights, and copies of its other state, so that a step changes nothing."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from lightning_memopt._compat.torch import fake_tensor_mode
from lightning_memopt.errors import PlanningError

LARGEST_REAL = 1 << 20  # elements


class FakeTensors(TorchFunctionMode):
    """Replaces floats with fake tensors. Token ids, labels and masks keep their values, as models branch on those.

    All lie on the CPU. While this mode is active, `copy.deepcopy` replaces tensors in the same way.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.fakes = fake_tensor_mode()
        self.made: list[Tensor] = []
        self._dtype = dtype

    def tensor(self, tensor: Tensor) -> Tensor:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if is_float or tensor.is_meta or tensor.numel() > LARGEST_REAL:
            dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
            with self.fakes:
                self.made.append(torch.empty(tensor.shape, dtype=dtype, device="cpu"))
        else:
            self.made.append(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
        return self.made[-1]

    def copy_of(self, value: Any, memo: dict[int, Any] | None = None) -> Any:
        if isinstance(value, Dataset | DataLoader):  # large, and a step only reads them
            return value
        try:
            with self:
                return copy.deepcopy(value, memo)
        except Exception:  # a lock, a file, a process group
            if type(value) is dict:
                return {key: self.copy_of(member, memo) for key, member in value.items()}
            if type(value) in (list, tuple):
                return type(value)(self.copy_of(member, memo) for member in value)
            return _Withheld() if isinstance(value, Iterator) else value

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return self.tensor(args[0])
        return function(*args, **kwargs or {})

    @contextmanager
    def within(self, model: nn.Module, replacements: Mapping[int, Any]) -> Iterator[None]:
        """Swaps the model's state for fake tensors and copies, or for the `replacements`, which are keyed by `id`.

        The modules stay the same objects, which hooks and closures refer to.
        """
        originals = {module: dict(vars(module)) for module in model.modules()}
        memo = {id(module): module for module in originals} | dict(replacements)
        memo |= {id(weight): nn.Parameter(self.tensor(weight), weight.requires_grad) for weight in model.parameters()}
        copies = [
            {name: value if name == "forward" else self.copy_of(value, memo) for name, value in fields.items()}
            for fields in originals.values()
        ]
        try:
            for module, fields in zip(originals, copies, strict=True):
                vars(module).update(fields)
            yield
        finally:
            for module, fields in originals.items():
                for name in vars(module).keys() - fields.keys():
                    del vars(module)[name]
                vars(module).update(fields)


class _Withheld(Iterator[Any]):
    def __next__(self) -> Any:
        raise PlanningError("it reads from an iterator that cannot be copied, whose items would then be missing")
