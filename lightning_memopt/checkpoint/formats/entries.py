"""The dicts within a dict of the user's own making, and which of them is the model."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lightning_memopt.checkpoint import description
from lightning_memopt.checkpoint.formats import named_optimizer
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.torch_reader import is_tensor
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import ConfigurationError, UnknownCheckpointError, listed

HOW_TO_CHOOSE = "Name the model's entry with --model-key, or with `model_key=` of ResumeFromShards."
MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")

Key = tuple[Any, ...]  # from the top level down

_EXTRA_STATE = "_extra_state"
_USUAL_KEYS = ("model", "state_dict")
_NOT_A_MODEL, _ONLY_TENSORS, _VECTORS, _MATRICES = range(4)


def text(key: Key) -> str:
    return ".".join(map(str, key)) or "."


class Entries:
    """What a saved dict has, by key.

    Attributes:
        dicts: All but the `optimizers` and those within a module's extra state.
        models: Those of them that are most like a model. There is at least one.
        pickled: Where a whole `nn.Module` was saved, which is not read.
    """

    def __init__(self, saved: Any) -> None:
        has_dicts = any(isinstance(item, dict) for _, item in _items(saved))
        self._tree = dict(_items(saved)) if has_dicts else saved  # also for `(weights, optimizer)`
        self.dicts = dict(_dicts_in(self._tree, ()))
        self.optimizers = {key: self.dicts.pop(key) for key in list(self.dicts) if _is_of_an_optimizer(self.dicts[key])}
        self.pickled = [
            (*key, name) for key, entry in self.dicts.items() for name in entry if _is_a_module(entry[name])
        ]
        likeness = {key: _likeness(key, entry) for key, entry in self.dicts.items()}
        most = _MATRICES if self.pickled else max([_ONLY_TENSORS, *likeness.values()])
        found = [key for key in likeness if likeness[key] == most]
        self.models = [()] * (() in found) + outermost([key for key in found if key])
        if not self.models or not isinstance(self._tree, dict):
            what = "an optimizer's state, but no weights" if self.optimizers else "no weights under names"
            if self.pickled:
                what = f"a pickled module under {listed(map(text, self.pickled))}, and not its state dict"
            raise UnknownCheckpointError(f"it holds {what}. It has {description.of_value(saved)}.")

    def model(self, wanted: str | None, usual_keys: Sequence[str]) -> Key:
        """Returns the one that the user wants, or the one under a usual key, or else the only one."""
        choices = listed((f"`{text(key)}`" for key in self.models), 10)
        if wanted is not None:
            key = next((key for key in self.dicts if text(key) == wanted), None)
            if key is None or not any(self.weights(key)):
                raise ConfigurationError(
                    f"The model key {wanted!r} names no entry with tensors. Give one of {choices}."
                )
            return key
        if usual := [(name,) for name in usual_keys if any(map(is_tensor, self.dicts.get((name,), {}).values()))]:
            return usual[0]
        if len(self.models) == 1:
            return self.models[0]
        shared = max((key for key in self.dicts if all(own[: len(key)] == key for own in self.models)), key=len)
        has_all = shared not in self.models and {key[:-1] for key, _ in self.weights(shared)}.issuperset(self.models)
        together = f" `{text(shared)}` takes them together, as parts of one." if has_all else ""
        raise UnknownCheckpointError(f"each of {choices} could be the model. {HOW_TO_CHOOSE}{together}")

    def weights(self, key: Key) -> Iterator[tuple[Key, Any]]:
        """Inner dicts are submodules, unless they lie beside weights at the top level, as all else in torchtitan's."""
        has_submodules = bool(key) or not any(map(is_tensor, self.dicts[key].values()))
        is_model_alone = bool(key) and key[-1] in _USUAL_KEYS
        for name, value in self.dicts[key].items():
            if is_tensor(value) or str(name).endswith(_EXTRA_STATE) or (is_model_alone and not _items(value)):
                yield (*key, name), value
            elif has_submodules and (*key, name) in self.dicts:
                yield from self.weights((*key, name))

    def without(self, taken: Collection[Key]) -> dict[Any, Any]:
        """Returns the rest of the saved dict, without the containers that are left empty."""
        return _without(self._tree, [key for key in taken if key])


def outermost(keys: Sequence[Key]) -> list[Key]:
    known = set(keys)
    return [key for key in keys if not any(key[:at] in known for at in range(len(key)))]


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ())


def _dicts_in(value: Any, key: Key) -> Iterator[tuple[Key, dict[Any, Any]]]:
    if isinstance(value, dict):
        named_optimizer.unflatten(value)
        yield key, value
        if "param_groups" in value:
            return
    for name, item in _items(value):
        if not str(name).endswith(_EXTRA_STATE):
            yield from _dicts_in(item, (*key, name))


def _is_of_an_optimizer(entry: dict[Any, Any]) -> bool:
    return "param_groups" in entry or any(is_tensor(entry.get(name)) for name in MOMENTS)


def _is_a_module(value: Any) -> bool:
    return isinstance(value, StandIn) and any(value.attributes.get(key) for key in ("_modules", "_parameters"))


def _likeness(key: Key, entry: dict[Any, Any]) -> int:
    """A random state or a count is a tensor too, but neither a matrix nor a vector of floats."""
    tensors = [value for value in entry.values() if isinstance(value, StoredTensor)]
    if any(len(tensor.shape) > 1 for tensor in tensors):
        return _MATRICES
    if any(tensor.shape and tensor.dtype.is_floating_point for tensor in tensors):
        return _VECTORS
    is_where_a_model_is = not key or key[-1] in _USUAL_KEYS
    return _ONLY_TENSORS if tensors and len(tensors) == len(entry) and is_where_a_model_is else _NOT_A_MODEL


def _without(value: Any, taken: Collection[Key]) -> Any:
    within: dict[Any, list[Key]] = {}
    for name, *rest in taken:
        within.setdefault(name, []).append(tuple(rest))
    left = {}
    for name, item in _items(value):
        if name not in within:
            left[name] = item
        elif () not in within[name] and (smaller := _without(item, within[name])):
            left[name] = smaller
    return left if isinstance(value, dict) else type(value)(left.values())
