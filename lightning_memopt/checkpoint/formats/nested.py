"""A dict of the user's own making. Its model, optimizers and schedulers are told by what they hold."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import add
from typing import Any

from lightning_memopt.checkpoint import description
from lightning_memopt.checkpoint.formats import named_optimizer
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.plain import classes_in, loaded
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, steps_taken
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.torch_reader import is_tensor
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import ConfigurationError, UnknownCheckpointError, listed

HOW_TO_CHOOSE = (
    "Name the model's entry with --model-key, or with `model_key=` of ResumeFromShards or `open_checkpoint`."
)

_Key = tuple[Any, ...]  # from the top level down
_Entries = dict[_Key, dict[Any, Any]]

_EXTRA_STATE = "_extra_state"
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
_STEPS = ("global_step", "step", "iteration")
_TYPES_IN_LIGHTNING = {"callbacks": dict, "epoch": int, "global_step": int, "lr_schedulers": list}
_USUAL_KEYS = ("model", "state_dict")


def state_of(format: str, saved: Any, hints: Hints, usual_keys: Sequence[str] = ()) -> LogicalState:
    """Unless the user names the model, it is under one of `usual_keys`, or is the only entry that could be one."""
    has_dicts = any(isinstance(item, dict) for _, item in _items(saved))
    tree = dict(_items(saved)) if has_dicts else saved  # also for `(weights, optimizer)`
    entries = dict(_entries(tree, ()))
    of_optimizers = {key: entries.pop(key) for key in list(entries) if _is_of_an_optimizer(entries[key])}
    pickled = [(*key, name) for key, entry in entries.items() for name in entry if _is_a_module(entry[name])]
    if not (models := _models(entries, only_matrices=bool(pickled))) or not isinstance(tree, dict):
        what = "an optimizer's state, but no weights" if of_optimizers else "no weights under names"
        what = f"a pickled module under {listed(map(_text, pickled))}, and not its state dict" if pickled else what
        raise UnknownCheckpointError(f"it holds {what}. It has {description.of_value(saved)}.")
    model = _chosen(models, entries, hints.model_key, usual_keys)
    weights = dict(_weights(model, entries))
    state_dict = {".".join(map(str, key[len(model) :])): value for key, value in weights.items()}
    modules = {key[:-1] for key in weights}
    others = [key for key in models if key and key not in modules]

    beside = {key: entry for key, entry in entries.items() if key != model[: len(key)]}
    schedulers = _outermost({key: entry for key, entry in beside.items() if "last_epoch" in entry})
    schedulers = schedulers if _are_numbered(schedulers) else {}  # so the new run steps its own to the saved step
    scalers = {key: entry for key, entry in beside.items() if "_growth_tracker" in entry}
    trainer = _without(tree, {*weights, *others, *of_optimizers, *schedulers, *scalers} - {()})
    trainer = {
        key if isinstance(value, _TYPES_IN_LIGHTNING.get(key, object)) else f"saved_{key}": value
        for key, value in trainer.items()
    }
    state = LogicalState.of(format, state_dict, trainer)
    try:
        optimizers = {key: named_optimizer.read(entry) for key, entry in of_optimizers.items()}
        if len(parts := [key for key in models if key in modules]) > 1:
            optimizers |= dict(_with_prefixes(parts, len(model), entries, optimizers))
        own = _optimizers_of(model, others, state_dict, optimizers) if others else list(optimizers)
        state.optimizers = [optimizers[key] for key in own]
        others += [key for key in optimizers if key not in own]
        if not _are_numbered(own) and not all(optimizer.has_names for optimizer in state.optimizers):
            order = (
                f"The optimizers have no names. Where shapes leave a choice, their order is {listed(map(_text, own))}."
            )
            state.optimizers[0].caveats.append(order)
    except UnknownCheckpointError as reason:
        state.unread_optimizer = str(reason)
    if schedulers and len(state.optimizers) == len(of_optimizers) and not classes_in(list(schedulers.values())):
        state.trainer["lr_schedulers"] = [_with_integer_keys(entry) for entry in schedulers.values()]
    if len(scalers) == 1:
        [state.trainer["MixedPrecision"]] = scalers.values()
    recorded = (entries.get(key, {}).get(name) for name in _STEPS for key in ((), model[:-1], ("train_state",)))
    state.step = next((step for step in map(_integer, recorded) if step is not None), steps_taken(state.optimizers))
    if state.step is None and state.optimizers:
        state.optimizers[0].caveats.append("The checkpoint does not record its step, so a run counts from 0.")
    if others or pickled:
        state.caveats.append(f"The model is `{_text(model)}`, so {listed(map(_text, others + pickled))} is left out.")
    return state


def _is_a_module(value: Any) -> bool:
    return isinstance(value, StandIn) and any(value.attributes.get(key) for key in ("_modules", "_parameters"))


def _are_numbered(keys: Iterable[_Key]) -> bool:
    """Else nothing shows their order."""
    return len({re.sub(r"[\d_.]", "", _text(key)) for key in keys}) <= 1


def _is_of_an_optimizer(entry: dict[Any, Any]) -> bool:
    return "param_groups" in entry or any(is_tensor(entry.get(name)) for name in _MOMENTS)


def _entries(value: Any, key: _Key) -> Iterator[tuple[_Key, dict[Any, Any]]]:
    """Yields every dict, but for those within an optimizer's state or a module's extra state."""
    if isinstance(value, dict):
        named_optimizer.unflatten(value)
        yield key, value
        if "param_groups" in value:
            return
    for name, item in _items(value):
        if not str(name).endswith(_EXTRA_STATE):
            yield from _entries(item, (*key, name))


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ())


def _text(key: _Key) -> str:
    return ".".join(map(str, key)) or "."


def _models(entries: _Entries, *, only_matrices: bool) -> list[_Key]:
    """Returns the entries with matrices, or else those with vectors of floats, as a random state or a count is not."""

    def likeness(key: _Key) -> int:
        tensors = [value for value in entries[key].values() if isinstance(value, StoredTensor)]
        if any(len(tensor.shape) > 1 for tensor in tensors):
            return 3
        if any(tensor.shape and tensor.dtype.is_floating_point for tensor in tensors):
            return 2
        is_only_tensors = tensors and len(tensors) == len(entries[key])
        return int(bool(is_only_tensors and (not key or key[-1] in _USUAL_KEYS)))

    most = 3 if only_matrices else max(map(likeness, entries), default=0)
    found = {key: entry for key, entry in entries.items() if most and likeness(key) == most}
    return [()] * (() in found) + list(_outermost({key: entry for key, entry in found.items() if key}))


def _outermost(entries: _Entries) -> _Entries:
    return {key: entry for key, entry in entries.items() if not any(key[:at] in entries for at in range(len(key)))}


def _chosen(models: list[_Key], entries: _Entries, wanted: str | None, usual_keys: Sequence[str]) -> _Key:
    choices = listed((f"`{_text(key)}`" for key in models), 10)
    if wanted is not None:
        key = next((key for key in entries if _text(key) == wanted), None)
        if key is None or not any(_weights(key, entries)):
            raise ConfigurationError(f"The model key {wanted!r} names no entry with tensors. Give one of {choices}.")
        return key
    if usual := [(name,) for name in usual_keys if any(map(is_tensor, entries.get((name,), {}).values()))]:
        return usual[0]
    if len(models) > 1:
        shared = max((key for key in entries if all(own[: len(key)] == key for own in models)), key=len)
        has_all = shared not in models and {key[:-1] for key, _ in _weights(shared, entries)}.issuperset(models)
        together = f" `{_text(shared)}` takes them together, as parts of one." if has_all else ""
        raise UnknownCheckpointError(f"each of {choices} could be the model. {HOW_TO_CHOOSE}{together}")
    return models[0]


def _weights(key: _Key, entries: _Entries) -> Iterator[tuple[_Key, Any]]:
    """Inner dicts are submodules, unless they lie beside weights at the top level, where torchtitan has all else."""
    has_submodules = bool(key) or not any(map(is_tensor, entries[key].values()))
    is_model_alone = bool(key) and key[-1] in _USUAL_KEYS
    for name, value in entries[key].items():
        if is_tensor(value) or str(name).endswith(_EXTRA_STATE) or (is_model_alone and not _items(value)):
            yield (*key, name), value
        elif has_submodules and (*key, name) in entries:
            yield from _weights((*key, name), entries)


def _optimizers_of(
    model: _Key, others: list[_Key], weights: Mapping[str, Any], optimizers: Mapping[_Key, OptimizerState]
) -> list[_Key]:
    """Returns those that fit `model`, and are not named after `others`. If they overlap, those named most like it."""
    own_words = _words(model)
    other_words = set().union(*map(_words, others)) - own_words
    shapes = {getattr(weight, "shape", None) for weight in weights.values()}

    def fits(optimizer: OptimizerState) -> bool:
        return all(
            value.shape == getattr(weights.get(name), "shape", None) if optimizer.has_names else value.shape in shapes
            for name, entries in optimizer.state.items()
            for value in map(entries.get, _MOMENTS)
            if isinstance(value, StoredTensor)
        )

    def overlap(keys: list[_Key]) -> bool:
        names = [name for key in keys for group in optimizers[key].names for name in group]
        return len(set(names)) < len(names)

    fitting = [key for key, optimizer in optimizers.items() if fits(optimizer) and not _words(key) & other_words]
    if overlap(fitting):
        most = max(len(_words(key) & own_words) for key in fitting)
        fitting = [key for key in fitting if len(_words(key) & own_words) == most]
    if overlap(fitting):
        raise UnknownCheckpointError(f"each of {listed(map(_text, fitting))} could be that of `{_text(model)}`")
    return fitting


def _with_prefixes(
    parts: list[_Key], depth: int, entries: _Entries, optimizers: Mapping[_Key, OptimizerState]
) -> Iterator[tuple[_Key, OptimizerState]]:
    """Where several entries are taken as one model, an optimizer may have the names within one of them."""
    named = {key: optimizer for key, optimizer in optimizers.items() if optimizer.has_names and optimizer.state}
    owners: dict[_Key, _Key] = {}
    for part in parts if named else ():
        for key in _optimizers_of(part, [other for other in parts if other != part], entries[part], named):
            if owners.setdefault(key, part) != part:
                raise UnknownCheckpointError(f"`{_text(key)}` fits both `{_text(owners[key])}` and `{_text(part)}`")
            yield key, named[key].renamed(partial(add, f"{_text(part[depth:])}."))


def _words(key: _Key) -> set[str]:
    return set(re.findall(r"[^\W_]+", _text(key))) - {"state", "dict"}


def _without(value: Any, taken: Collection[_Key]) -> Any:
    """Also drops the containers that this leaves empty."""
    within: dict[Any, list[_Key]] = {}
    for name, *rest in taken:
        within.setdefault(name, []).append(tuple(rest))
    left = {}
    for name, item in _items(value):
        if name not in within:
            left[name] = item
        elif () not in within[name] and (smaller := _without(item, within[name])):
            left[name] = smaller
    return left if isinstance(value, dict) else type(value)(left.values())


def _with_integer_keys(value: Any) -> Any:
    """DCP turns keys into strings, also the milestones of a scheduler."""
    if isinstance(value, dict):
        return {int(key) if str(key).isdecimal() else key: _with_integer_keys(item) for key, item in value.items()}
    return list(map(_with_integer_keys, value)) if isinstance(value, list) else value


def _integer(value: Any) -> int | None:
    if isinstance(value, StoredTensor) and value.numel == 1 and not value.dtype.is_floating_point:
        return int(loaded(value))
    return value if type(value) is int else None
