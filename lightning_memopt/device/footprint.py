"""Amounts of memory."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes on one device by kind. `other` is all but tensors, plus the buffers of collectives."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.other

    def __str__(self) -> str:
        largest_first = sorted(vars(self).items(), key=lambda item: -item[1])
        return ", ".join(f"{kind} {size(count)}" for kind, count in largest_first if count)


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.2f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 10 * 2**20 else f"{count / 2**10:,.0f} KiB"
