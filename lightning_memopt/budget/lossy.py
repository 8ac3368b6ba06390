"""What the savings that change the result would take off a peak. No plan ever chooses them."""

from collections.abc import Iterable

from torch import nn

from lightning_memopt.budget.state import ModelState
from lightning_memopt.device.footprint import Footprint

_FOUR_BITS = 1 / 2 + 4 / 64  # bytes a weight, with a scale for every 64
_EIGHT_BIT_ADAM = 2 * (1 + 4 / 256)  # two moments, each with a scale for every 256


def lossy_savings(model: nn.Module, blocks: Iterable[nn.Module], state: ModelState, peak: Footprint) -> dict[str, int]:
    """Returns bytes by the name of each saving. Of sharded or offloaded tensors only this device's share counts."""
    frozen = [weight for weight in model.parameters() if weight.is_floating_point() and not weight.requires_grad]
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    matrices = [weight for weight in frozen if weight.ndim == 2 and weight in in_blocks]
    share = min(1, peak.weights / max(state.weights, 1))

    def saved(weights: list[nn.Parameter], size: float) -> int:
        return int(share * sum(weight.numel() * max(weight.element_size() - size, 0) for weight in weights))

    moments = min(peak.optimizer, state.update.state * state.trainable)  # without the update's temporaries
    per_weight = max(state.update.state * state.element_size, _EIGHT_BIT_ADAM)
    return {
        "8-bit Adam (`model.optimizer=adamw_8bit`)": int(moments * (1 - _EIGHT_BIT_ADAM / per_weight)),
        "frozen weights in bfloat16 (`model.frozen_dtype=bfloat16`)": saved(frozen, 2),
        "frozen weights in 4 bits (`model.frozen_dtype=nf4`)": saved(matrices, _FOUR_BITS),
    }
