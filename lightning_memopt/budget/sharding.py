"""Lists the ZeRO stages and offloads that a budget may choose from, and chooses one from the size of the state."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt.budget.plan import IN_BACKWARD, WHOLE, Hardware, Sharding
from lightning_memopt.budget.planner import Candidate, Constraints, solve
from lightning_memopt.budget.state import ModelState
from lightning_memopt.device import Accelerator
from lightning_memopt.device.footprint import MIB
from lightning_memopt.optim.probe import is_per_parameter
from lightning_memopt.options import Options
from lightning_memopt.parallel.zero.deepspeed import support
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

NOTABLE = 16 * MIB
# Of the room, for activations. They have more in the first step, when the optimizer has no state yet.
_RESERVE, _LARGER_RESERVE = 0.1, 0.25


def as_set(options: Options) -> Sharding:
    """Returns the sharding that the options ask for without a budget's help."""
    return _sharding(options.zero, options.zero.stage, options.zero.offload)


def _sharding(zero: ZeroSettings, stage: int, offload: str | None) -> Sharding:
    return Sharding(stage, offload, zero.backend if stage else None, bool(stage and zero.group_size))


def settings_for(sharding: Sharding, zero: ZeroSettings) -> ZeroSettings:
    path = zero.offload_path if sharding.offload else None
    zero = replace(zero, group_size=(zero.group_size or "node") if sharding.is_grouped else None)
    return replace(zero, stage=sharding.stage, offload=sharding.offload, offload_path=path, resident=sharding.resident)


def open_shardings(options: Options, hardware: Hardware) -> list[Sharding]:
    """Returns those that agree with what the user set, and that can save memory on this hardware."""
    zero = options.zero
    highest = 1 if options.tensor_parallel > 1 and zero.backend == "deepspeed" else 3
    stages = range(zero.stage, highest + 1) if options.stage_is_open else [zero.stage]
    can_offload = zero.offload is None and hardware.can_offload
    shardings = []
    for stage in stages:
        if stage == zero.stage or hardware.ranks > 1:
            shardings.append(_sharding(zero, stage, zero.offload))
        if can_offload and stage >= (3 if hardware.disk else 1):
            # At stage 3 the PyTorch backend offloads as much as it must, of the weights too.
            kinds = ["optimizer"] * (stage < 3 or zero.backend != "torch") + ["all"] * (stage == 3)
            shardings += [_sharding(zero, stage, offload) for offload in kinds]
    if not zero.group_size and hardware.group_ranks:  # it holds more, so it comes first
        at = int(not zero.stage)
        shardings[at:at] = [each._replace(is_grouped=True) for each in shardings[at:] if each.offload == zero.offload]
    return shardings


def by_state(constraints: Constraints, budget: float, *, may_move_up: bool) -> Sharding:
    """Returns the fastest sharding that leaves activations some room, before any have been measured."""

    def leaving(share: float, among: Sequence[Sharding]) -> tuple[Sharding, int]:
        candidate = Candidate.of_state_alone(share * max(budget - constraints.baseline, 0), constraints.state)
        solution = solve([candidate], replace(constraints, shardings=among, may_offload=False), budget)
        return solution.plan.sharding._replace(update=WHOLE), solution.peak

    share = _RESERVE if may_move_up else _LARGER_RESERVE
    (sharding, peak), (first, first_peak) = (leaving(share, constraints.shardings[:count]) for count in (None, 1))
    sharding = first if peak > budget and first_peak - peak < min(NOTABLE, first_peak / 50) else sharding
    return leaving(_LARGER_RESERVE, [sharding])[0] if sharding.is_divisible else sharding


def worthwhile(updates: Sequence[str], state: ModelState) -> tuple[str, ...]:
    """Returns those of the ways to update that save notably more than the one before."""
    if state.update.is_guess or state.trainable < NOTABLE:
        return (WHOLE,)
    saved_in_backward = state.trainable - state.outside_blocks - 2 * state.largest_block
    return tuple(each for each in updates if each != IN_BACKWARD or saved_in_backward >= NOTABLE)


def obstacle(
    sharding: Sharding,
    options: Options,
    hardware: Hardware,
    model: nn.Module,
    training: Training,
    optimizers: Sequence[Optimizer],
) -> str | None:
    """Returns why a budget should not choose it. What the user has asked for is for set-up to refuse."""
    stepped_on = torch.device("cpu" if sharding.offload or not Accelerator.count() else hardware.device)
    if options.zero.stage or not sharding.backend or sharding.is_mapped(hardware):  # there any optimizer can use files
        return None
    if sharding.backend == "deepspeed":
        return support.missing() or support.unsupported(model, training, optimizers or None, stepped_on)
    joint = (type(each).__name__ for each in optimizers if not is_per_parameter(each, stepped_on))
    return next(
        (f"{name} does not update each weight on its own, so its state cannot be sharded" for name in joint), None
    )
