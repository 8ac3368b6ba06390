"""A step's memory at the few moments at which it can peak, with what each choice adds at each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lightning_memopt.loss.head import SMALLEST_ROWS

# Bytes at each moment, in two rows. ONNX Runtime's arena stays as large as it ever was, so the two peaks add up.
Curve = np.ndarray
ARENA, HEAP = 0, 1

OPERATORS_PER_REPLAY = 50  # what its snapshot and its checks cost


@dataclass(frozen=True)
class Cost:
    curve: Curve
    seconds: float
    kept: int  # by a block, from its forward to its backward
    pinned: Curve  # what is left of the curve when all that autograd saves is offloaded


@dataclass(frozen=True)
class Profile:
    step: Mapping[int | None, Cost]  # by `Plan.loss_rows`, without what the blocks keep
    gradients: Curve  # those that have arrived
    is_forward: np.ndarray
    blocks: Mapping[str, Mapping[str, Cost]] = field(default_factory=dict)  # by name and mode
    graphs: int = 1  # how many different ones the blocks need
    turnover: tuple[int, int] = (0, 0)  # the most that one block allocates, forward and backward, in each row
    entries: Mapping[str, int] = field(default_factory=dict)  # the moment before each block's last call
    working: Mapping[str, int] = field(default_factory=dict)  # the most that one call of each block holds at once
    unsliced: Mapping[str, str] = field(default_factory=dict)  # the blocks that cannot be sliced, with the reasons
    generated_kernels: int = 0  # how many of its operators need machine code for their shapes
    head_copies: Curve | int = 0  # the part of `step` that the chunked loss keeps of its weights

    @classmethod
    def of_state_alone(cls, activations: int, gradients: int) -> "Profile":
        """Returns a profile with a single moment, for a step of which nothing is known."""
        curve = np.array([[0], [activations]])
        return cls({None: Cost(curve, 0.0, 0, curve)}, np.array([[0], [gradients]]), np.zeros(1, bool))


def loss_rows_below(default: int) -> list[int | None]:
    """Returns the chunk sizes to try: None for the default, and then its successive halves."""
    choices: list[int | None] = [None]
    while default > SMALLEST_ROWS:
        choices.append(default := SMALLEST_ROWS * -(-default // (2 * SMALLEST_ROWS)))
    return choices
