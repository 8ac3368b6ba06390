"""Finds the parameters of an optimizer whose state was saved by position alone.

A group is taken to list its parameters in the model's order. The moments' shapes must then leave one possibility.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

Shapes = Mapping[str, torch.Size]
Slots = list[list[torch.Size | None]]  # for each group and position, the parameter's shape if its state shows it
_Choices = tuple[Any, int, str] | None  # a linked list: the earlier choices, a group, and its next parameter

_LIKE_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
_MAX_POSSIBILITIES = 2000


def slots_of(groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Mapping[str, Any]]) -> Slots:
    def shape(entries: Mapping[str, Any]) -> torch.Size | None:
        return next((entries[key].shape for key in _LIKE_THE_WEIGHT if hasattr(entries.get(key), "shape")), None)

    return [[shape(state.get(key, {})) for key in group["params"]] for group in groups]


def fit(slots: Slots, names: list[list[str]], shapes: Shapes) -> bool:
    """Tells whether these groups of names have the sizes and the shapes of the saved ones."""
    return list(map(len, slots)) == list(map(len, names)) and all(
        slot in (None, shapes.get(name))
        for group, members in zip(slots, names, strict=True)
        for slot, name in zip(group, members, strict=True)
    )


def names_in(model: nn.Module, shapes: Shapes, slots: Slots) -> list[list[str]] | None:
    """Is `names_among`, except that where shapes leave a choice, it tries the groups of Hugging Face's Trainer."""
    if (names := names_among(shapes, slots)) or len(slots) != 2:
        return names
    norms = {name for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)}
    undecayed = {name for name in shapes if name.rpartition(".")[0] in norms or _NOT_DECAYED.search(name)}
    return _dealt(shapes, slots, lambda name, group: group == (name in undecayed))


def names_among(shapes: Shapes, slots: Slots) -> list[list[str]] | None:
    """Returns each group's names, or None if the shapes leave no way or several."""
    if names := _dealt(shapes, slots, lambda name, group: True):
        return names
    # A frozen weight shows no shape. In a group of matrices alone, or of vectors alone, it is taken to be one too.
    kinds = [{len(slot) > 1 for slot in group if slot is not None} or {False, True} for group in slots]
    return _dealt(shapes, slots, lambda name, group: (len(shapes[name]) > 1) in kinds[group])


def _dealt(shapes: Shapes, slots: Slots, may_join: Callable[[str, int], bool]) -> list[list[str]] | None:
    """Returns None unless all ways to deal out `shapes` give each moment the same owner."""
    spare = len(shapes) - sum(map(len, slots))  # buffers, and weights that the optimizer did not have
    owners: dict[tuple[int, str, int], int] = {}  # numbers each distinct way to give out the moments so far
    # By how far each group is filled: at most two such ways, since two already are one too many.
    ways: dict[tuple[int, ...], dict[int, _Choices]] = {(0,) * len(slots): {0: None}}
    for seen, (name, shape) in enumerate(shapes.items()):
        earlier, ways = ways, {}
        for filled, possible in earlier.items():
            for owner, choices in list(possible.items())[:2]:
                if seen - sum(filled) < spare:
                    ways.setdefault(filled, {})[owner] = choices
                for group, at in enumerate(filled):
                    if at < len(slots[group]) and slots[group][at] in (None, shape) and may_join(name, group):
                        key = owner, name, sum(map(len, slots[:group])) + at
                        new = owner if slots[group][at] is None else owners.setdefault(key, len(owners) + 1)
                        after = (*filled[:group], at + 1, *filled[group + 1 :])
                        ways.setdefault(after, {})[new] = choices, group, name
        if len(ways) > _MAX_POSSIBILITIES:
            return None
    complete = list(ways.get(tuple(map(len, slots)), {}).values())
    return _groups(complete[0], len(slots)) if len(complete) == 1 else None


def _groups(choices: _Choices, count: int) -> list[list[str]]:
    groups: list[list[str]] = [[] for _ in range(count)]
    while choices:
        choices, group, name = choices
        groups[group].append(name)
    return [names[::-1] for names in groups]
