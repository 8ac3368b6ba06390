"""The global random streams."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from lightning_memopt._compat.torch import TorchDispatchMode, is_mutating, tensors_in
from lightning_memopt.device import HOST, Accelerator, device_of


class RandomState:
    """Holds the streams of PyTorch, Python and NumPy, as they were when this object was made.

    NumPy's takes the longest to read, and a captured graph never draws from it.
    """

    def __init__(self, *, with_numpy: bool = True) -> None:
        devices = {"PyTorch's": HOST, "CUDA's": Accelerator.started()}
        self._generators = {owner: device.generator for owner, device in devices.items() if device}
        self._torch = {owner: generator.get_state() for owner, generator in self._generators.items()}
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False) if with_numpy else None

    def restore(self) -> None:
        for owner, generator in self._generators.items():
            generator.set_state(self._torch[owner])
        random.setstate(self._python)
        if self._numpy is not None:
            np.random.set_state(self._numpy)

    def as_saved(self, device: torch.device) -> dict[str, Any]:
        with keeping_random_state():
            self.restore()
            return random_state(device)

    def by_name(self) -> dict[str, Any]:
        streams = self._torch | {"Python's": self._python, "NumPy's": self._numpy}
        return {f"{owner} random stream": state for owner, state in streams.items()}


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restores the streams on exit, also after an exception, which Lightning's `isolate_rng` does not."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def random_state(device: torch.device) -> dict[str, Any]:
    """Returns the states of PyTorch's, Python's and NumPy's generators, in types that `weights_only=True` loads."""
    version, words, gaussian = random.getstate()
    name, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gaussian),
        "numpy": (name, torch.from_numpy(np.asarray(keys).astype(np.int64)), *rest),
    }
    return state | ({} if device_of(device).is_host else {device.type: device_of(device).generator.get_state()})


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"].clone())
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    if device.type in state:
        device_of(device).generator.set_state(state[device.type].clone())


class DrawingOn(TorchDispatchMode):
    """Gives tensors that are built on the host the random values that they would have had on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = [each.device for each in tensors_in(args)] or [kwargs.get("device")]
        is_default_stream = torch.Tag.nondeterministic_seeded in operator.tags and kwargs.get("generator") is None
        if not is_default_stream or "out" in kwargs or any(place != HOST.torch_device for place in places):
            return operator(*args, **kwargs)
        moved = [each.to(self._device) if isinstance(each, torch.Tensor) else each for each in args]
        result = operator(*moved, **kwargs | ({"device": self._device} if "device" in kwargs else {}))
        return (
            args[0].copy_(result)
            if is_mutating(operator)
            else apply_to_collection(result, torch.Tensor, torch.Tensor.cpu)
        )
