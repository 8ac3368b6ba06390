"""Where a rank's share of each parameter lies, in the same terms at every ZeRO stage."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def full_shape(parameter: Tensor) -> torch.Size:
    """Also of a parameter that stage 3 has emptied."""
    return getattr(parameter, "ds_shape", parameter.shape)


def held_weights(model: nn.Module) -> list[Tensor]:
    """Parameters and buffers; of a parameter that stage 3 has emptied, this rank's share."""
    return [getattr(tensor, "ds_tensor", tensor) for tensor in (*model.parameters(), *model.buffers())]


def weight_names(model: nn.Module) -> dict[nn.Parameter, str]:
    """A tied weight goes by its first name."""
    return {weight: name for name, weight in model.named_parameters()}


@contextmanager
def holding(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Within this context each weight has the given value for its data."""
    previous = {weight: weight.data for weight in values}
    for weight, value in values.items():
        weight.data = value
    try:
        yield
    finally:
        for weight, value in previous.items():
            weight.data = value


def shaped_as(shapes: Mapping[Tensor, torch.Size]) -> AbstractContextManager[None]:
    """Gives weights these shapes but no data, for code that counts them or sorts them by `ndim`."""
    return holding({weight: weight.new_full((), torch.nan).expand(shape) for weight, shape in shapes.items()})


@dataclass(frozen=True)
class Piece:
    """Flat elements `start` to `stop` of a parameter, found at `offset` in their partition. It may be empty."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Partition:
    """One flat tensor that the optimizer steps. Every rank lists the same parameters in it."""

    group: int
    master: Tensor
    size: int
    pieces: list[Piece]
    master_is_weights: bool  # else it is a copy: in float32 for 16-bit weights, or offloaded
