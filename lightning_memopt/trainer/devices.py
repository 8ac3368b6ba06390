"""Makes the strategy Lightning's `SingleDeviceStrategy` on one device, and its `DDPStrategy` on several.

Lightning and other libraries tell a distributed run by the strategy's class, and the devices are not known until a
Trainer is built. So the strategy takes its base class then.
"""

import functools
from typing import Any

import torch

from lightning_memopt._compat.lightning import OUR_MODULES, StrategyBase, package_of


class OnAnyDevices(StrategyBase):
    """Until a Trainer has it, it holds the settings of a `DDPStrategy` without being one."""

    _declared_class: type | None = None  # in a class that `_with_base` has made

    def _take_settings(self, ddp: StrategyBase) -> None:
        vars(self).update(vars(ddp), parallel_devices=ddp.parallel_devices, num_nodes=ddp.num_nodes)

    def _configure_launcher(self) -> None:
        """The Trainer calls this last, once it has set the devices and the cluster."""
        strategies, devices, nodes = package_of(self).strategies, self.parallel_devices, self.num_nodes
        assert devices
        if len(devices) * nodes == 1:
            self.__class__ = _with_base(self._declared_class or type(self), strategies.SingleDeviceStrategy)
            self.__dict__ = vars(strategies.SingleDeviceStrategy(devices[0])) | vars(self)
            return
        self.__class__ = _with_base(self._declared_class or type(self), strategies.DDPStrategy)
        self.parallel_devices, self.num_nodes = devices, nodes
        self.set_world_ranks()
        super()._configure_launcher()

    # These two are abstract until then, which would forbid building the strategy.

    @property
    def root_device(self) -> torch.device:
        return super().root_device

    @property
    def is_global_zero(self) -> bool:
        return super().is_global_zero

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, type(self).__bases__ if self._declared_class else (type(self),), self.__getstate__()

    def __repr__(self) -> str:
        """A Trainer from Lightning's other import name shows this as it refuses the strategy."""
        own = package_of(self).__name__
        [other] = OUR_MODULES.keys() - {own}
        return f"<{type(self).__name__} for {own}; for {other}, import it from {OUR_MODULES[other]}>"


@functools.cache
def _with_base(declared: type, base: type) -> Any:
    names = {"__module__": declared.__module__, "__qualname__": declared.__qualname__, "__doc__": declared.__doc__}
    return type(declared.__name__, (declared, base), names | {"_declared_class": declared})


def _new(declared: type, base: type | None = None) -> Any:
    return object.__new__(_with_base(declared, base) if base else declared)
