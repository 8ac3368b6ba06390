"""The global random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lightning_memopt.device import HOST, Accelerator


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
