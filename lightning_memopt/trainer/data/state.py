"""What decides a loader's next batches besides the data: random streams, and what its samplers keep between epochs."""

import json
import math
import random
import struct
import zlib
from base64 import b64decode, b64encode
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, Sampler

States = dict[str, str]  # by the name of a generator or an attribute; as text, which is quick to compare and to load

_GLOBAL = {"torch": torch.default_generator, "python": random, "numpy": np.random}
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
_PYTHON_STATE = struct.Struct("<625Id")
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64  # enough for nested transforms and datasets, and too few for their data
_LONGEST_LIST, _MOST_FILES = 1 << 22, 1 << 16
_MOST_DRAWS = 1024


class LoaderState:
    """Covers the host's global streams, and the generators, epoch counters and shuffled lists within `roots`.

    An attribute counts once it differs from `first_seen`, so a setting that is changed between two runs stays changed.
    """

    def __init__(self, *roots: Any, first_seen: States, with_lists: bool = True) -> None:
        self.generators: dict[str, Any] = {}
        self._attributes: dict[str, tuple[Any, str]] = {}
        self._first_seen = first_seen
        names: Counter[str] = Counter()
        for owner, is_sampler, name, value in _walk(roots):
            is_generator = isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
            if is_generator or _is_bookkeeping(owner, is_sampler, name, value, with_lists):
                names[label := f"{type(owner).__name__}.{name}"] += 1
                label += f" {names[label]}" * (names[label] > 1)
                if is_generator:
                    self.generators[label] = value
                else:
                    self._attributes[label] = owner, name
        for label in self._attributes.keys() - first_seen.keys():
            owner, name = self._attributes[label]
            is_seed = isinstance(owner, DistributedSampler) and name == "seed"  # Lightning's setting, not the user's
            first_seen[label] = "" if is_seed else self._text(label)

    def streams(self) -> States:
        return global_streams() | self.own_streams()

    def own_streams(self) -> States:
        return {name: _state_of(generator) for name, generator in self.generators.items()}

    def attributes(self) -> States:
        return {label: text for label in self._attributes if (text := self._text(label)) != self._first_seen[label]}

    def name_of(self, generator: torch.Generator | None) -> str:
        return next((name for name, own in self.generators.items() if own is generator), "torch")

    def restore(self, states: Mapping[str, str], *, is_complete: bool = False) -> None:
        """If `states` is complete, the attributes that it lacks were as first seen."""
        set_global_streams(states)
        for name, generator in self.generators.items():
            if name in states:
                _set_state(generator, states[name])
        for label, (owner, name) in self._attributes.items():
            text = states.get(label, self._first_seen[label] if is_complete else None)
            if text and text != self._text(label):
                _assign(owner, name, json.loads(text))

    def _text(self, label: str) -> str:
        owner, name = self._attributes[label]
        value = getattr(owner, name, None)
        return as_text(_as_permutation(value) if isinstance(owner, Dataset) and isinstance(value, list) else value)


class DrawLog:
    """Notes the random streams wherever a pass over a loader depends on them, so that it can be run again.

    The model draws from the same streams between two batches, and is not there when the pass is replayed.
    """

    def __init__(self, state: LoaderState, saved: Mapping[str, Any] | None = None) -> None:
        self._state, self.is_replaying = state, saved is not None
        self.starts: dict[str, States] = dict(saved["starts"]) if saved else {}
        self.draws: dict[str, States] = dict(saved["draws"]) if saved else {}
        self.has_gaps: bool = saved["has_gaps"] if saved else False
        self._left: States = {}  # each stream as the loader's latest draw left it
        self._open: tuple[str, States] | None = None

    def as_saved(self) -> dict[str, Any]:
        return {"starts": dict(self.starts), "draws": dict(self.draws), "has_gaps": self.has_gaps}

    def start(self, event: str) -> None:
        """Notes the attributes, and those streams that are drawn from until the next `start` or `end`."""
        self.end()
        if self.is_replaying and event in self.starts:
            self._state.restore(self.starts[event], is_complete=True)
        else:
            self.starts[event], self._open = self._state.attributes(), (event, self._state.streams())

    def end(self) -> None:
        if self._open:
            (event, before), after, self._open = self._open, self._state.streams(), None
            self.starts[event] |= {name: text for name, text in before.items() if text != after[name]}

    def draw(self, event: str, call: Callable[[], Any]) -> Any:
        if self.is_replaying:
            self._state.restore(self.draws.get(event, {}))
        before = self._state.streams()
        result = call()
        drawn = {name: text for name, text in self._state.streams().items() if text != before[name]}
        self.draws.pop(event, None)
        if moved := {name: before[name] for name in drawn if before[name] != self._left.get(name)}:
            self.draws[event] = moved
        if len(self.draws) > _MOST_DRAWS:
            del self.draws[next(iter(self.draws))]
            self.has_gaps = True
        self._left |= drawn
        return result


def global_streams() -> States:
    return {name: _state_of(generator) for name, generator in _GLOBAL.items()}


def set_global_streams(states: Mapping[str, str]) -> None:
    for name in _GLOBAL.keys() & states.keys():
        _set_state(_GLOBAL[name], states[name])


def forget_loaded_state(loader: Any) -> bool:
    """Two libraries would start later epochs from it too. Returns whether persistent workers have a copy of it."""
    if _is_from(loader, "litdata"):
        loader.restore = False  # it waits to be asked for a batch past the last, which Lightning never does
    dataset = getattr(loader, "dataset", None)
    members = (dataset, *getattr(dataset, "__dict__", {}).values())
    streams: list[Any] = [each for each in members if isinstance(each, IterableDataset) and _is_from(each, "datasets")]
    for stream in streams:  # unless its `set_epoch` is called
        stream.load_state_dict({})
    return bool(streams)


def _is_from(value: Any, package: str) -> bool:
    return any(base.__module__.startswith(f"{package}.") for base in type(value).__mro__)


def as_text(value: Any) -> str:
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else None)


def torch_state(text: str) -> Tensor:
    return torch.frombuffer(bytearray(b64decode(text)), dtype=torch.uint8)


def _walk(roots: tuple[Any, ...]) -> Iterator[tuple[Any, bool, str, Any]]:
    """Yields each member with its owner, whether that is a sampler, and its name. The nearest come first."""
    queue, seen = deque((root, False) for root in roots), set(map(id, roots))
    while queue:
        owner, is_sampler = queue.popleft()
        # Its loader saves that, but not the epoch that a hook has set.
        is_saved = isinstance(owner, Dataset) and hasattr(owner, "state_dict") and hasattr(roots[0], "state_dict")
        for name, value in _members(owner):
            if is_saved and "epoch" not in name:
                continue
            if type(value) is int or id(value) not in seen:
                yield owner, is_sampler, name, value
            if id(value) not in seen and len(seen) < _MOST_OBJECTS and _may_hold_state(value):
                seen.add(id(value))
                queue.append((value, isinstance(value, Sampler) or name.endswith("sampler")))


def _may_hold_state(value: Any) -> bool:
    if value is None or isinstance(value, int | float | str | bytes | type | ModuleType | FunctionType):
        return False
    return not {"Trainer", "LightningModule", "_BaseDataLoaderIter"} & {base.__name__ for base in type(value).__mro__}


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, np.random.Generator):
        return [("bit_generator", value.bit_generator)]
    if isinstance(value, MethodType | partial):
        value = [value.__self__] if isinstance(value, MethodType) else [value.func, *value.args, value.keywords]
    if isinstance(value, dict | list | tuple):
        items = () if len(value) > _MOST_ITEMS else value.values() if isinstance(value, dict) else value
        return [("item", item) for item in items]
    return list(getattr(value, "__dict__", {}).items())


def _is_bookkeeping(owner: Any, is_sampler: bool, name: str, value: Any, with_lists: bool) -> bool:
    """A dataset's other attributes are left alone: they may say what it has opened or cached."""
    if name == "item" or not (is_sampler or isinstance(owner, Dataset)):
        return False
    is_library = type(owner).__module__.startswith(("torch.", "lightning.", "pytorch_lightning."))
    is_sampler &= not is_library
    is_array = isinstance(value, Tensor | np.ndarray) and "int" in str(value.dtype)
    if type(value) is int or (is_array and not value.ndim):
        return is_sampler or "epoch" in name or (name == "seed" and isinstance(owner, DistributedSampler))
    if is_array:
        return with_lists and is_sampler and math.prod(value.shape) <= _LONGEST_LIST
    if not with_lists or type(value) is not list:
        return False
    if is_sampler:
        return _is_list_of(int, value) or all(_is_list_of(int, item) for item in value)
    is_short = isinstance(owner, IterableDataset) and len(value) <= _MOST_FILES
    return is_short and (_is_list_of(str, value) or _is_list_of(int, value))


def _is_list_of(kind: type, value: Any) -> bool:
    return type(value) is list and len(value) <= _LONGEST_LIST and set(map(type, value)) <= {kind}


def _as_permutation(items: list[Any]) -> dict[str, Any]:
    """A dataset's list may be its data, which must stay out of a checkpoint."""
    ordered = sorted(items, key=str)
    places = {item: place for place, item in enumerate(map(str, ordered))}
    return {"order": [places[str(item)] for item in items], "of": zlib.crc32(as_text(ordered).encode())}


def _assign(owner: Any, name: str, value: Any) -> None:
    """In place, since other objects or processes may share it."""
    old = getattr(owner, name, None)
    if isinstance(old, Tensor | np.ndarray):
        new: Any = old.new_tensor(value) if isinstance(old, Tensor) else np.array(value, old.dtype)
        if new.shape == old.shape:
            old[...] = new
        else:
            setattr(owner, name, new)
    elif isinstance(value, dict):
        if isinstance(old, list) and value["of"] == _as_permutation(old)["of"]:
            old[:] = list(map(sorted(old, key=str).__getitem__, value["order"]))
    elif isinstance(old, list) and isinstance(value, list):
        old[:] = value
    else:
        setattr(owner, name, value)


def _state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return b64encode(generator.get_state().numpy().data).decode()
    if hasattr(generator, "getstate"):
        _, words, gaussian = generator.getstate()
        return b64encode(_PYTHON_STATE.pack(*words, math.nan if gaussian is None else gaussian)).decode()
    state = generator.state if isinstance(generator, np.random.BitGenerator) else generator.get_state(legacy=False)
    return json.dumps(state, default=lambda array: {"dtype": array.dtype.str, "data": b64encode(array).decode()})


def _set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch_state(text))
    elif hasattr(generator, "setstate"):
        *words, gaussian = _PYTHON_STATE.unpack(b64decode(text))
        generator.setstate((random.Random.VERSION, tuple(words), None if math.isnan(gaussian) else gaussian))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = json.loads(text, object_hook=_as_array)
    else:
        generator.set_state(json.loads(text, object_hook=_as_array))


def _as_array(entries: dict[str, Any]) -> Any:
    return np.frombuffer(b64decode(entries["data"]), entries["dtype"]) if "data" in entries else entries
