"""Chooses the ZeRO stage and offload for a memory budget, before the model is set up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.budget.plan import IN_BACKWARD, WHOLE, Sharding
from lightning_memopt.device.footprint import MIB
from lightning_memopt.errors import listed
from lightning_memopt.optim.probe import is_per_parameter
from lightning_memopt.parallel.zero.deepspeed import support
from lightning_memopt.trainer.dry_run import DryRun
from lightning_memopt.trainer.gradient_readers import exact_updates
from lightning_memopt.trainer.planner import Choice, Given, Planner
from lightning_memopt.trainer.planning import training_of

_NOTABLE = 16 * MIB


def choose_sharding(
    choose: Callable[[Given], Choice],
    given: Given,
    limit: float,
    planner: Planner,
    trainer: Trainer,
    device: torch.device,
) -> tuple[Choice, Given, str]:
    """Returns the choice among the shardings that would run, those shardings, and why others were left out.

    The first of `given.shardings` is the one that the options ask for.
    """
    choice = choose(given)
    if choice.peak <= limit and choice.plan.sharding[:3] == given.shardings[0][:3]:
        return choice, given, ""
    why_not = _obstacles(planner, choice.search.predictors[0].profile.trained, trainer, device)
    reasons = {each: next(filter(None, given.gather(why_not(each))), None) for each in given.shardings[1:]}
    if not (reason := next(filter(None, reasons.values()), None)):
        return choice, given, ""
    usable: Sequence[Sharding] = [each for each in given.shardings if not reasons.get(each)]
    given = replace(given, shardings=usable)
    return choose(given), given, f"Some ZeRO settings were left out, as {reason}."


def worthwhile_updates(dry_run: DryRun, trainer: Trainer, device: torch.device) -> tuple[str, ...]:
    """Returns the ways to update that are exact for this run, and that save notably more than the one before."""
    state, hardware = dry_run.state, dry_run.hardware
    if trainer.world_size > 1 or hardware.ranks > 1 or state.update.is_guess or state.trainable < _NOTABLE:
        return (WHOLE,)
    with dry_run.own_optimizers() as own:
        exact = exact_updates(trainer, own) if all(is_per_parameter(each, device) for each in own) else (WHOLE,)
    saved_in_backward = state.trainable - state.outside_blocks - 2 * state.largest_block
    return tuple(each for each in exact if each != IN_BACKWARD or saved_in_backward >= _NOTABLE)


def _obstacles(
    planner: Planner, trained: frozenset[str] | None, trainer: Trainer, device: torch.device
) -> Callable[[Sharding], str | None]:
    dry_run = planner.dry_run

    @cache
    def obstacle(backend: str, stepped_on: torch.device) -> str | None:
        unused = listed(sorted(dry_run.state.optimized - trained)) if trained is not None else ""
        if dry_run.state.update.is_guess:
            return "the optimizer could not be probed (set `zero_stage` to use it anyway)"
        # There any optimizer can use files.
        if backend == "torch" and dry_run.hardware.ranks == 1 and dry_run.hardware.is_on_host:
            return None
        with dry_run.own_optimizers() as optimizers:
            if backend == "torch":
                joint = [type(each).__name__ for each in optimizers if not is_per_parameter(each, stepped_on)]
                return (
                    f"{joint[0]} does not update each weight on its own, so its state cannot be sharded"
                    if joint
                    else None
                )
            if unused:
                return f"DeepSpeed would decay weights without a gradient ({unused}), unless you freeze them"
            return support.missing() or support.unsupported(
                dry_run.module, training_of(trainer), optimizers, stepped_on
            )

    def why_not(sharding: Sharding) -> str | None:
        if planner.options.zero.stage or not sharding.backend:  # the user has asked for ZeRO, and set-up will see to it
            return None
        return obstacle(sharding.backend, torch.device("cpu") if sharding.offload else device)

    return why_not
