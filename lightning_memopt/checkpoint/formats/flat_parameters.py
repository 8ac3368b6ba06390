"""The optimizer state of the older FSDP, which is flat and has no names. Sizes must leave one way to cut it up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from lightning_memopt.checkpoint import positions
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor, have_same_values, joined, leading

Weights = Mapping[str, StoredTensor]

_BY_ORDER = "The optimizer's state has no names. It was matched by size, taking each group to be in the model's order."
_PROBE = 256
_MAX_POSSIBILITIES = 2000


class Unmatched(Exception):
    """Says why the state cannot be given to the parameters."""


def unflattened(
    optimizer: OptimizerState, pieces: Callable[[StoredTensor], list[StoredTensor]], weights: Weights, ranks: int
) -> OptimizerState:
    """`pieces` gives a moment's part from each of the `ranks` that shard it. `weights` are in the model's order."""
    flat = {
        key: {kind: joined(pieces(own), kind) if isinstance(own, StoredTensor) else own for kind, own in state.items()}
        for key, state in optimizer.state.items()
    }
    sizes = [[_size(flat.get(key, {})) for key in group] for group in optimizer.names]
    is_even = all([piece.numel for piece in pieces(own)] == [own.numel] * ranks for own in optimizer.tensors())
    match = partial(_of_flat_parameters, ranks=ranks) if is_even else _of_original_parameters
    owners = match(sizes, weights) or match(sizes, _without_ties(weights))
    if not owners:
        raise Unmatched("it is in FSDP's flat parameters, whose sizes do not show which modules were wrapped")
    result = OptimizerState([], caveats=[] if is_even else [_BY_ORDER])
    for group, members in zip(optimizer.groups, owners, strict=True):
        result.groups.append(group | {"params": [name for names in members for name in names]})
        for key, names in zip(group["params"], members, strict=True):
            result.state |= _cut(flat[key], names, weights) if key in flat else {}
    return result


def _size(state: Mapping[str, Any]) -> int | None:
    return next((value.numel for value in state.values() if isinstance(value, StoredTensor)), None)


def _cut(state: Mapping[str, Any], names: Sequence[str], weights: Weights) -> dict[str, dict[str, Any]]:
    def part(value: Any, name: str, start: int) -> Any:
        if isinstance(value, StoredTensor):
            return leading(value, weights[name].shape, name, start)
        return value.clone() if isinstance(value, torch.Tensor) else value  # an optimizer counts in place

    starts = accumulate((weights[name].numel for name in names), initial=0)
    return {
        name: {kind: part(value, name, start) for kind, value in state.items()}
        for name, start in zip(names, starts, strict=False)
    }


def _without_ties(weights: Weights) -> Weights:
    """The files have a copy for each name of a tied matrix, and a flat parameter has it once."""
    seen: dict[Any, str] = {}
    distinct = {}
    for name, weight in weights.items():
        head = weight.read_flat(0, min(weight.numel, _PROBE)).tolist()
        first = seen.setdefault((weight.shape, *head), name) if len(weight.shape) > 1 and any(head) else name
        if first == name or not have_same_values(weights[first], weight):
            distinct[name] = weight
    return distinct


def _of_original_parameters(sizes: list[list[int | None]], weights: Weights) -> list[list[list[str]]] | None:
    """Under `use_orig_params` each parameter has its own state, which is on the ranks that its elements fall to."""
    slots = [[None if size is None else torch.Size([size]) for size in group] for group in sizes]
    names = positions.names_among({name: torch.Size([weight.numel]) for name, weight in weights.items()}, slots)
    return [[[name] for name in group] for group in names] if names else None


def _of_flat_parameters(sizes: list[list[int | None]], weights: Weights, ranks: int) -> list[list[list[str]]] | None:
    """Each wrapped module has one, padded to divide among the ranks. The first has all that the others leave."""
    known = [size for size in sizes[0] if size is not None]
    if len(sizes) != 1 or known != sizes[0]:
        return None
    ways = [*_ways(known[0], known[1:], weights, ranks), *_ways(0, known, weights, ranks)]
    distinct = {tuple(tuple(names) for names in way if names) for way in ways}
    return [list(map(list, distinct.pop()))] if len(distinct) == 1 else None


def _ways(root: int, wrapped: list[int], weights: Weights, ranks: int) -> Iterator[list[list[str]]]:
    """Yields the names in the root and in each wrapped module, for up to two ways that give these sizes."""
    names = list(weights)
    ends = list(accumulate((weight.numel for weight in weights.values()), initial=0))
    spans: dict[str, tuple[int, int]] = {}
    for at, name in enumerate(names):
        for module in accumulate(name.split(".")[:-1], "{}.{}".format):
            spans[module] = spans.get(module, (at,))[0], at + 1
    stops: dict[int, set[int]] = {}
    for start, stop in spans.values():
        stops.setdefault(start, set()).add(stop)

    # At each weight, by the count of wrapped modules and the size of the root so far: the spans of those modules.
    reached: dict[int, dict[tuple[int, int], list[tuple[range, ...]]]] = {0: {(0, 0): [()]}}
    for at in range(len(names)):
        if len(possible := reached.pop(at, {})) > _MAX_POSSIBILITIES:
            return
        for (count, size), ways in possible.items():
            if (grown := size + weights[names[at]].numel) <= root:
                reached.setdefault(at + 1, {}).setdefault((count, grown), []).extend(ways[:2])
            for stop in stops.get(at, ()) if count < len(wrapped) else ():
                if 0 <= wrapped[count] - (ends[stop] - ends[at]) < ranks:
                    longer = [(*way, range(at, stop)) for way in ways[:2]]
                    reached.setdefault(stop, {}).setdefault((count + 1, size), []).extend(longer)
    for (count, size), ways in reached.get(len(names), {}).items():
        for way in ways[:2] if count == len(wrapped) and root - size < ranks else ():
            inner = {at for span in way for at in span}
            yield [[name for at, name in enumerate(names) if at not in inner], *([names[at] for at in s] for s in way)]
