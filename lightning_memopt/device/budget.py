"""Parses `memory_budget`, and converts it to bytes."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import ConfigurationError

_AMOUNT = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<percent>%)|(?P<prefix>[kmgt])(?P<binary>i?)b|b?)", re.I)
_SMALLEST = 1 << 10  # a lower number has lost its unit


@dataclass(frozen=True)
class Budget:
    written: int | float | str
    amount: float
    is_share: bool

    @classmethod
    def parse(cls, value: Any) -> "Budget":
        match = _AMOUNT.fullmatch(value.strip()) if isinstance(value, str) else None
        amount = value if type(value) in (int, float) else math.nan
        if match and match["percent"] and 0 < float(match["number"]) <= 100:
            return cls(value, float(match["number"]) / 100, is_share=True)
        if match and not match["percent"]:
            power = " kmgt".index((match["prefix"] or " ").lower())
            amount = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
        if not _SMALLEST <= amount < math.inf:
            raise ConfigurationError(
                f'memory_budget={value!r} is not valid. Give a size such as "6GiB" or "6GB", a number of bytes, or a '
                'share of the device such as "80%".'
            )
        return cls(value, amount, is_share=False)

    def bytes_on(self, device: torch.device, processes: int) -> int:
        """Returns one process's budget. The `processes` of a node have a GPU each, but share the host's memory."""
        return int(self.amount * room_on(device, processes) if self.is_share else self.amount)

    def described(self, count: int) -> str:
        is_plain = isinstance(self.written, str) and self.written.lower().endswith("ib")
        return f"memory_budget={self.written!r}" + ("" if is_plain else f" ({size(count)})")


def room_on(device: torch.device, processes: int) -> int:
    memory = device_of(device)
    return memory.share(memory.capacity(), processes)
