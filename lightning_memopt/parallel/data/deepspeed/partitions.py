"""Describes DeepSpeed's flat partitions, in the same terms at every ZeRO stage."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Slice:
    """Locates flat elements `start` to `stop` of a parameter at `offset` in their partition. It may be empty."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Partition:
    """Is one flat tensor that the optimizer steps. Every rank lists the same parameters in it."""

    group: int
    master: Tensor
    size: int
    slices: list[Slice]
    master_is_weights: bool  # else it is a copy: in float32 for 16-bit weights, or offloaded
