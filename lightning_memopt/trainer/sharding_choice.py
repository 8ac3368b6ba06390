"""Chooses the ZeRO stage and offload for a memory budget, before the model is set up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._notices import listed
from lightning_memopt.parallel.data import selection
from lightning_memopt.planner.setting import Sharding
from lightning_memopt.trainer.planner import Choice, Given, Planner
from lightning_memopt.trainer.planning import training_of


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
    if choice.peak <= limit and choice.plan.sharding == given.shardings[0]:
        return choice, given, ""
    why_not = _obstacles(planner, choice.search.predictors[0].profile.trained, trainer, device)
    reasons = {each: next(filter(None, given.gather(why_not(each))), None) for each in given.shardings[1:]}
    if not (reason := next(filter(None, reasons.values()), None)):
        return choice, given, ""
    usable: Sequence[Sharding] = [each for each in given.shardings if not reasons.get(each)]
    given = replace(given, shardings=usable)
    return choose(given), given, f"Some ZeRO settings were left out, as {reason}."


def _obstacles(
    planner: Planner, trained: frozenset[str] | None, trainer: Trainer, device: torch.device
) -> Callable[[Sharding], str | None]:
    dry_run = planner.dry_run

    @cache
    def obstacle(backend: str, stepped_on: torch.device) -> str | None:
        unused = listed(sorted(dry_run.state.optimized - trained)) if trained is not None else ""
        if dry_run.state.update.is_guess:
            return "the optimizer could not be probed (set `zero_stage` to use it anyway)"
        with dry_run.own_optimizers() as optimizers:
            return selection.why_not_planned(
                backend, dry_run.module, training_of(trainer), optimizers, stepped_on, unused
            )

    def why_not(sharding: Sharding) -> str | None:
        if planner.options.zero.stage or not sharding.backend:  # the user has asked for ZeRO, and set-up will see to it
            return None
        return obstacle(sharding.backend, torch.device("cpu") if sharding.offload else device)

    return why_not
