"""What differs between kinds of device, and the measuring and moving of memory."""

import functools

import torch

from lightning_memopt.device.accelerator import Accelerator
from lightning_memopt.device.base import Device
from lightning_memopt.device.host import Host

__all__ = ["HOST", "Accelerator", "Device", "device_of"]

HOST = Host(torch.device("cpu"))


@functools.cache
def device_of(device: torch.device | str) -> Device:
    """Starts nothing, so it also serves a plan for hardware that is absent."""
    device = torch.device(device)
    return HOST if device.type in ("cpu", "meta") else Accelerator(device)
