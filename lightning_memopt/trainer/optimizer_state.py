"""Matches a checkpoint's optimizer state to a run's optimizers by name, and restores the step and the schedule."""

import re
from collections.abc import Callable, Container, Mapping
from itertools import chain
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import LightningModule, Trainer, set_global_step
from lightning_memopt.checkpoint import positions
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.state import IMPLEMENTATION, OptimizerState, steps_taken
from lightning_memopt.errors import CheckpointError, Notices, listed
from lightning_memopt.optim.parameters import parameter_names, weight_names
from lightning_memopt.trainer import schedules


def full_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)  # under Lightning's DeepSpeedStrategy


_SHOWN = 20
_MARKS = {  # of the state of PyTorch's optimizers
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam"), ("exp_avg_sq",)),
    **dict.fromkeys(("SGD", "Muon"), ("momentum_buffer",)),
    **{"Adafactor": ("row_var", "variance"), "Adadelta": ("acc_delta",), "Adagrad": ("sum",), "Adamax": ("exp_inf",)},
    **{"ASGD": ("ax",), "NAdam": ("mu_product",), "RMSprop": ("square_avg",), "Rprop": ("prev",)},
}
_RATE = re.compile(r"(^|_)lr$")


def raise_if_any(what: str, problems: Mapping[str, list[str]], hint: str) -> None:
    if lines := [f"{kind}: {listed(names, _SHOWN)}." for kind, names in problems.items() if names]:
        raise CheckpointError("\n".join([f"The checkpoint does not fit {what}.", *lines, hint]))


def restore_optimizers(
    trainer: Trainer,
    checkpoint: Mapping[str, Any],
    load: Callable[[Mapping[Optimizer, OptimizerState]], None],
    notices: Notices,
) -> None:
    """`load` gets each optimizer's state, laid out in that optimizer's own groups."""
    is_foreign, optimizers = "loops" not in checkpoint, trainer.optimizers
    dealt = _dealt_out(trainer.lightning_module, optimizers, checkpoint) if is_foreign else None
    checkpoint = {**checkpoint, **(dealt or {})}
    if (count := len(checkpoint["optimizer_states"])) not in (0, len(optimizers)):
        raise CheckpointError(f"The checkpoint has {count} optimizers, and this run has {len(optimizers)}.")
    if not count:
        notices.say("no optimizer", "The checkpoint has no optimizer state, so the optimizer starts afresh.")
    # A scheduler without a saved state is stepped from its start, and needs the learning rates from there.
    replays_schedule = is_foreign and not schedules.suit(checkpoint["lr_schedulers"], trainer)
    replays_schedule |= bool(dealt and checkpoint["lr_schedulers"])  # which are in the order of the saved optimizers
    model, states = trainer.lightning_module, {}
    rates: dict[str, Any] = {}
    for index, optimizer in enumerate(optimizers[:count]):
        state_dict = checkpoint["optimizer_states"][index]
        names = lightning_format.parameter_names(checkpoint, index)
        if names is None and is_foreign:
            names = _inferred_names(model, optimizer, state_dict, checkpoint["state_dict"])
        names = _names_for(model, optimizer, state_dict, names, notices if is_foreign else None)
        saved = lightning_format.by_name(state_dict, names)
        _require_fitting_optimizer(model, optimizer, saved)
        groups = _groups_for(model, optimizer, saved.groups, notices, with_rates=not replays_schedule)
        rates |= {name: group["lr"] for group in saved.groups if "lr" in group for name in group["params"]}
        states[optimizer] = OptimizerState(groups, _with_native_steps(optimizer, saved.state))
    own_steps = {optimizer: steps_taken([saved]) for optimizer, saved in states.items() if len(states) > 1}
    load(states)
    if is_foreign:
        set_global_step(trainer, checkpoint["global_step"])
    if replays_schedule:
        checkpoint["lr_schedulers"].clear()
        schedules.replay(trainer, checkpoint["global_step"], own_steps, notices)
        schedules.compare_rates(model, optimizers, rates, notices)
    elif is_foreign:  # DCP drops empty dicts, which a scheduler looks for
        own = (config.scheduler.state_dict() for config in trainer.lr_scheduler_configs)
        checkpoint["lr_schedulers"][:] = map(or_, own, checkpoint["lr_schedulers"])


def _dealt_out(model: nn.Module, optimizers: list[Optimizer], checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns entries for `checkpoint` with a state for each of this run's optimizers, unless its own are that.

    Another trainer may have saved them in another order, or several as one.
    """
    saved, live = checkpoint["optimizer_states"], [parameter_names(model, optimizer) for optimizer in optimizers]
    names = [lightning_format.parameter_names(checkpoint, index) for index in range(len(saved))]
    if not saved or len(saved) == len(live) == 1:
        return None
    if not all(names):
        shapes = {name: full_shape(weight) for name, weight in model.named_parameters()}
        slots = [positions.slots_of(own["param_groups"], own["state"]) for own in saved]
        fitting = [[at for at, own in enumerate(slots) if positions.fit(own, groups, shapes)] for groups in live]
        order = [at for own in fitting for at in own]
        if order == sorted(order) or sorted(order) != list(range(len(saved))):
            return None
        return {"optimizer_states": [saved[at] for at in order], lightning_format.KEY: {}}
    named = list(map(lightning_format.by_name, saved, names))
    theirs, ours = ([set(chain(*groups)) for groups in each] for each in ([own.names for own in named], live))
    everyone = set().union(*theirs)
    if theirs == ours or everyone != set().union(*ours) or sum(map(len, theirs)) > len(everyone):
        return None
    state = {name: entries for own in named for name, entries in own.state.items()}
    states = []
    for wanted in ours:
        groups = (g | {"params": [name for name in g["params"] if name in wanted]} for own in named for g in own.groups)
        states.append(OptimizerState([group for group in groups if group["params"]], state))
    return {
        "optimizer_states": [lightning_format.by_position(own, LazyTensor) for own in states],
        lightning_format.KEY: {"parameter_names": [own.names for own in states]},
    }


def _inferred_names(
    model: nn.Module, optimizer: Optimizer, state_dict: Mapping[str, Any], saved: Container[str]
) -> list[list[str]] | None:
    """Another trainer has numbered its own groups, which need not be this run's."""
    slots = positions.slots_of(state_dict["param_groups"], state_dict["state"])
    weights = dict(model.named_parameters())
    shapes = {name: full_shape(weight) for name, weight in weights.items()}
    if positions.fit(slots, live := parameter_names(model, optimizer), shapes):
        return live
    trained = {name for name in chain.from_iterable(live) if name in saved and weights[name].requires_grad}
    for candidates in (trained, saved):  # the saved groups may list frozen weights too
        if names := positions.names_in(model, {name: shapes[name] for name in shapes if name in candidates}, slots):
            return names
    return None


def _names_for(
    model: nn.Module,
    optimizer: Optimizer,
    state_dict: Mapping[str, Any],
    saved: list[list[str]] | None,
    notices: Notices | None,
) -> list[list[str]]:
    """The checkpoint's names if they are the model's. Else it goes by position, as in Lightning."""
    own = weight_names(model)
    first_name = {name: own[weight] for name, weight in model.named_parameters(remove_duplicate=False)}
    if saved and all(name in first_name for members in saved for name in members):
        return [[first_name[name] for name in members] for members in saved]
    live = parameter_names(model, optimizer)
    has, needs = [len(group["params"]) for group in state_dict["param_groups"]], list(map(len, live))
    if has != needs:
        raise CheckpointError(
            f"The checkpoint's optimizer has groups of {has} parameters, and this run's has {needs}. It stores no "
            "names, so give this run the same groups."
        )
    if saved and notices:
        strangers = listed((name for name in chain(*saved) if name not in first_name), 2)
        notices.say("names", f"The optimizer's {strangers} is not in the model, so its state is matched by position.")
    return live


def _require_fitting_optimizer(model: LightningModule, optimizer: Optimizer, saved: OptimizerState) -> None:
    live = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    weights = dict(zip(chain.from_iterable(parameter_names(model, optimizer)), live, strict=True))
    known = set(chain.from_iterable(saved.names))
    moments = {name: entries["exp_avg"] for name, entries in saved.state.items() if "exp_avg" in entries}
    problems = {
        "Trained here but not there": [name for name in weights if weights[name].requires_grad and name not in known],
        "Trained there but not here": [name for name in saved.state if name not in weights],
        "With moments of another shape": [
            name for name in moments if name in weights and moments[name].shape != full_shape(weights[name])
        ],
    }
    kind = type(optimizer).__name__ if type(optimizer).__module__.startswith("torch.") else ""
    keys = {key for entries in saved.state.values() for key in entries}
    would_drop_moments = moments and kind and "betas" not in optimizer.defaults
    if would_drop_moments or (keys - {"step"} and keys.isdisjoint(_MARKS.get(kind, keys))):
        problems[f"{kind} cannot carry on from"] = sorted(keys)
    elif isinstance(optimizer, torch.optim.Adam) and saved.state and not moments:  # also a class of the user's own
        problems["Adam cannot carry on from"] = sorted(keys)
    raise_if_any("this run's optimizer", problems, "`ResumeFromShards(path, optimizer=False)` takes the weights alone.")


def _groups_for(
    model: nn.Module, optimizer: Optimizer, saved: list[dict[str, Any]], notices: Notices, *, with_rates: bool
) -> list[dict[str, Any]]:
    """Each group takes the settings on which the saved groups of its parameters agree."""
    origin = {name: index for index, group in enumerate(saved) for name in group["params"]}
    groups = []
    for index, (group, names) in enumerate(zip(optimizer.param_groups, parameter_names(model, optimizer), strict=True)):
        is_same_empty_group = not names and index < len(saved) and not saved[index]["params"]
        found = {index} if is_same_empty_group else {origin[name] for name in names if name in origin}
        sources = [saved[at] for at in sorted(found)]
        keys = [key for key in dict.fromkeys(chain(*sources)) if key not in IMPLEMENTATION]
        keys = [key for key in keys if with_rates or not _RATE.search(str(key))]
        differing = [key for key in keys if len({repr(source.get(key)) for source in sources}) > 1]
        if kept := [str(key) for key in differing if key in group]:
            notices.say(
                ("groups", index),
                f"The parameters of group {index} were in several of the checkpoint's groups, so it keeps this run's "
                f"{', '.join(kept)}. Give this run the same groups to carry on with theirs.",
            )
        groups.append(group | {key: sources[0][key] for key in keys if key not in differing} | {"params": names})
    return groups


def _with_native_steps(optimizer: Optimizer, state: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """DeepSpeed's optimizers count in ints, and PyTorch's in tensors."""
    module = type(optimizer).__module__
    for entries in state.values():
        if "step" in entries and module.startswith("deepspeed."):
            entries["step"] = int(entries["step"])
        elif isinstance(entries.get("step"), int) and module.startswith("torch."):
            entries["step"] = torch.tensor(float(entries["step"]), dtype=torch.float32)
    return state
