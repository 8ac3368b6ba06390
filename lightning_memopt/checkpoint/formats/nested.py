"""A dict of the user's own making. Its model, optimizers and schedulers are told by what they hold."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import add
from typing import Any

from lightning_memopt.checkpoint.formats import named_optimizer
from lightning_memopt.checkpoint.formats.entries import MOMENTS, Entries, Key, outermost, text
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.plain import classes_in, loaded
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, steps_taken
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import UnknownCheckpointError, listed

_STEPS = ("global_step", "step", "iteration")
_TYPES_IN_LIGHTNING = {"callbacks": dict, "epoch": int, "global_step": int, "lr_schedulers": list}


def state_of(format: str, saved: Any, hints: Hints, usual_keys: Sequence[str] = ()) -> LogicalState:
    """Unless the user names the model, it is under one of `usual_keys`, or is the only entry that could be one."""
    entries = Entries(saved)
    weights = dict(entries.weights(model := entries.model(hints.model_key, usual_keys)))
    modules = {key[:-1] for key in weights}
    others = [key for key in entries.models if key and key not in modules]
    state_dict = {text(key[len(model) :]): value for key, value in weights.items()}
    try:
        optimizers, problem = _optimizers(entries, model, others, state_dict), None
    except UnknownCheckpointError as reason:
        optimizers, problem = {}, str(reason)
    trainer = _rest(entries, model, {*weights, *others}, has_every_optimizer=len(optimizers) == len(entries.optimizers))
    state = LogicalState.of(format, state_dict, trainer, optimizers=[*optimizers.values()], unread_optimizer=problem)

    places = (entries.dicts.get(key, {}).get(name) for name in _STEPS for key in ((), model[:-1], ("train_state",)))
    state.step = next((step for step in map(_integer, places) if step is not None), steps_taken(state.optimizers))
    if state.step is None and optimizers:
        state.optimizers[0].caveats.append("The checkpoint does not record its step, so a run counts from 0.")
    unused = [key for key in entries.optimizers if key not in optimizers and not problem]
    if left_out := others + unused + entries.pickled:
        state.caveats.append(f"The model is `{text(model)}`, so {listed(map(text, left_out))} is left out.")
    return state


def _rest(entries: Entries, model: Key, taken: set[Key], *, has_every_optimizer: bool) -> dict[str, Any]:
    """Returns the other entries, with the schedulers and the loss scale where Lightning has them."""
    beside = {key: entry for key, entry in entries.dicts.items() if key != model[: len(key)]}
    schedulers = outermost([key for key, entry in beside.items() if "last_epoch" in entry])
    schedulers = schedulers if _are_numbered(schedulers) else []  # so the new run steps its own to the saved step
    scalers = [key for key, entry in beside.items() if "_growth_tracker" in entry]
    rest = {
        key if isinstance(value, _TYPES_IN_LIGHTNING.get(key, object)) else f"saved_{key}": value
        for key, value in entries.without({*taken, *entries.optimizers, *schedulers, *scalers}).items()
    }
    if (states := [beside[key] for key in schedulers]) and has_every_optimizer and not classes_in(states):
        rest["lr_schedulers"] = _with_integer_keys(states)
    return rest | ({"MixedPrecision": beside[scalers[0]]} if len(scalers) == 1 else {})


def _optimizers(
    entries: Entries, model: Key, others: list[Key], weights: Mapping[str, Any]
) -> dict[Key, OptimizerState]:
    optimizers = {key: named_optimizer.read(entry) for key, entry in entries.optimizers.items()}
    if len(parts := [key for key in entries.models if key and key[: len(model)] == model and key not in others]) > 1:
        optimizers |= dict(_with_prefixes(parts, len(model), entries, optimizers))
    if others:
        optimizers = {key: optimizers[key] for key in _optimizers_of(model, others, weights, optimizers)}
    if not _are_numbered(optimizers) and not all(optimizer.has_names for optimizer in optimizers.values()):
        next(iter(optimizers.values())).caveats.append(
            f"The optimizers have no names. If shapes leave a choice, their order is {listed(map(text, optimizers))}."
        )
    return optimizers


def _are_numbered(keys: Iterable[Key]) -> bool:
    """Else nothing shows their order."""
    return len({re.sub(r"[\d_.]", "", text(key)) for key in keys}) <= 1


def _optimizers_of(
    model: Key, others: list[Key], weights: Mapping[str, Any], optimizers: Mapping[Key, OptimizerState]
) -> list[Key]:
    """Returns those that fit `model`, and are not named after `others`. If they overlap, those named most like it."""
    own_words = _words(model)
    other_words = set().union(*map(_words, others)) - own_words
    shapes = {getattr(weight, "shape", None) for weight in weights.values()}

    def fits(optimizer: OptimizerState) -> bool:
        return all(
            value.shape == getattr(weights.get(name), "shape", None) if optimizer.has_names else value.shape in shapes
            for name, entries in optimizer.state.items()
            for value in map(entries.get, MOMENTS)
            if isinstance(value, StoredTensor)
        )

    def overlap(keys: list[Key]) -> bool:
        names = [name for key in keys for group in optimizers[key].names for name in group]
        return len(set(names)) < len(names)

    fitting = [key for key, optimizer in optimizers.items() if fits(optimizer) and not _words(key) & other_words]
    if overlap(fitting):
        most = max(len(_words(key) & own_words) for key in fitting)
        fitting = [key for key in fitting if len(_words(key) & own_words) == most]
    if overlap(fitting):
        raise UnknownCheckpointError(f"each of {listed(map(text, fitting))} could be that of `{text(model)}`")
    return fitting


def _with_prefixes(
    parts: list[Key], depth: int, entries: Entries, optimizers: Mapping[Key, OptimizerState]
) -> Iterator[tuple[Key, OptimizerState]]:
    """Where several entries are taken as one model, an optimizer may have the names within one of them."""
    named = {key: optimizer for key, optimizer in optimizers.items() if optimizer.has_names and optimizer.state}
    owners: dict[Key, Key] = {}
    for part in parts if named else ():
        for key in _optimizers_of(part, [other for other in parts if other != part], entries.dicts[part], named):
            if owners.setdefault(key, part) != part:
                raise UnknownCheckpointError(f"`{text(key)}` fits both `{text(owners[key])}` and `{text(part)}`")
            yield key, named[key].renamed(partial(add, f"{text(part[depth:])}."))


def _words(key: Key) -> set[str]:
    return set(re.findall(r"[^\W_]+", text(key))) - {"state", "dict"}


def _with_integer_keys(value: Any) -> Any:
    """DCP turns keys into strings, also the milestones of a scheduler."""
    if isinstance(value, dict):
        return {int(key) if str(key).isdecimal() else key: _with_integer_keys(item) for key, item in value.items()}
    return list(map(_with_integer_keys, value)) if isinstance(value, list) else value


def _integer(value: Any) -> int | None:
    if isinstance(value, StoredTensor) and value.numel == 1 and not value.dtype.is_floating_point:
        return int(loaded(value))
    return value if type(value) is int else None
