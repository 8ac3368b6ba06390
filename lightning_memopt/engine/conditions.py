"""The global state that a computation depends on, so that it can run again as it ran before."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import sdpa_kernel

from lightning_memopt._compat.torch import attention_kernels
from lightning_memopt.device.random import RandomState

_DEVICES = ("cpu", "cuda")


class Conditions:
    """Holds the random streams, autocast, the default dtype and device, and the kernels that attention may use."""

    def __init__(self, *, with_numpy: bool = True) -> None:
        self.random = RandomState(with_numpy=with_numpy)
        self._attention = attention_kernels()
        self._autocast = {device: _autocast(device) for device in _DEVICES}
        self._dtype, self._device = torch.get_default_dtype(), torch.get_default_device()

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(RandomState().restore)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            self.random.restore()
            torch.set_default_dtype(self._dtype)
            if self._device != torch.get_default_device():
                stack.enter_context(self._device)
            if self._attention != attention_kernels():
                stack.enter_context(sdpa_kernel(self._attention, set_priority=True))
            for device, state in self._autocast.items():
                if state != _autocast(device):
                    stack.enter_context(torch.autocast(device, *state))
            yield


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def is_autocasting() -> bool:
    return any(map(torch.is_autocast_enabled, _DEVICES))


def _autocast(device: str) -> tuple[torch.dtype, bool, bool]:
    return torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), torch.is_autocast_cache_enabled()
