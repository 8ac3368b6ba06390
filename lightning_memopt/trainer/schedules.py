"""Brings a run's schedulers to the step of a checkpoint that has no state for them."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.errors import Notices, listed
from lightning_memopt.optim.parameters import parameter_names

# Releases of PyTorch add and drop these, and DCP drops what is empty.
_OPTIONAL_KEYS = re.compile(r"_|verbose|lr_lambdas|default_min_lr|use_beta1|anneal_func|scale_fn")


def suit(saved: list[dict[str, Any]], trainer: Trainer) -> bool:
    """Another trainer's states suit only schedulers of the same kind, over as many groups."""

    def suits(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
        is_same_kind = all(_OPTIONAL_KEYS.match(str(key)) for key in theirs.keys() ^ ours.keys())
        return is_same_kind and len(theirs.get("base_lrs", ())) == len(ours.get("base_lrs", ()))

    live = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return len(saved) == len(live) and all(map(suits, saved, live))


def replay(trainer: Trainer, steps: int, own_steps: Mapping[Any, int | None], notices: Notices) -> None:
    """With several optimizers, `steps` may be the sum of their `own_steps`."""
    for config in trainer.lr_scheduler_configs if steps else ():
        if config.interval != "step" or config.reduce_on_plateau:
            name = type(config.scheduler).__name__
            notices.say(
                name, f"The checkpoint has no state for {name}, which does not go by steps, so it starts afresh."
            )
            continue
        own = own_steps.get(getattr(config.scheduler, "optimizer", None)) or steps
        step_scheduler(trainer, config.scheduler, own // config.frequency)


def step_scheduler(trainer: Trainer, scheduler: Any, steps: int) -> None:
    """Moves it on without its optimizer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            trainer.lightning_module.lr_scheduler_step(scheduler, None)


def compare_rates(model: nn.Module, optimizers: list[Optimizer], saved: Mapping[str, Any], notices: Notices) -> None:
    pairs = {
        (float(saved[name]), float(group["lr"]))
        for optimizer in optimizers
        for group, names in zip(optimizer.param_groups, parameter_names(model, optimizer), strict=True)
        for name in names
        if name in saved and group.get("lr") is not None and saved[name] is not None
    }
    if changed := [
        f"{new:g} where it had {old:g}" for old, new in sorted(pairs) if not math.isclose(old, new, rel_tol=1e-4)
    ]:
        notices.say(
            "rates", f"This run's own schedule sets the learning rate, unlike the checkpoint's: {listed(changed)}."
        )
