"""Chooses further blocks where the activations are: beside the usual ones, and inside a large or an uncalled one."""

import inspect
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from lightning_memopt.blocks.discovery import Named, children_with_weights, has_forward
from lightning_memopt.blocks.rewind.variables import LIBRARIES, package_of
from lightning_memopt.blocks.routing import Forward, routed

MOST_SPLITS = 3
_DEEP_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)  # PyTorch's others save little but their input


class Segment(nn.Sequential):
    """Is a run of a Sequential's layers. It is no part of the model, and is called only within `segmented`."""

    whole: nn.Sequential
    siblings: list["Segment"]


def with_those_beside(
    model: nn.Module, blocks: Mapping[str, nn.Module], heads: Collection[nn.Module]
) -> dict[str, nn.Module]:
    """Adds the largest modules that hold neither a block nor the head of a chunked loss."""
    taken = {*heads, *(module for block in blocks.values() for module in block.modules())}
    return _distinct({**blocks, **dict(_candidates(model, "", taken))})


def finer(
    blocks: Mapping[str, nn.Module], working: Mapping[str, int], least: float, splits: int
) -> dict[str, nn.Module] | None:
    """Replaces the largest blocks with their parts, or returns None if that changes nothing or `splits` are enough.

    `working` has the bytes that a replay of each needs. One under `least` stays, and an unknown one is split.
    """
    least = max(max(working.values(), default=0) / 2, least)
    parts = {name: parts_of(name, block) for name, block in blocks.items() if working.get(name, math.inf) >= least}
    split = _distinct(dict(item for name, block in blocks.items() for item in parts.get(name) or [(name, block)]))
    return split if splits < MOST_SPLITS and split.keys() != blocks.keys() else None


def inner_modules(name: str, block: nn.Module, taken: Collection[nn.Module]) -> list[Named]:
    """Returns the largest that could be blocks, for a step that calls them and not the block itself."""
    return list(_candidates(block, f"{name}.", taken))


def other_methods(block: nn.Module, heads: Collection[nn.Module]) -> list[str]:
    """Returns those that the user has written beside `forward`, unless they might compute logits."""
    if any(module in heads or isinstance(module, nn.Embedding) for module in block.modules()):
        return []
    names = (name for base in type(block).__mro__ if package_of(base) not in LIBRARIES for name in vars(base))
    return [
        name
        for name in dict.fromkeys(names)
        if not hasattr(nn.Module, name) and not name.startswith("__")
        if inspect.isfunction(inspect.getattr_static(block, name))
    ]


@contextmanager
def segmented(blocks: Mapping[str, nn.Module]) -> Iterator[None]:
    """Within this context a Sequential runs its layers through those of its segments that are among `blocks`."""
    wholes: dict[nn.Module, list[Segment]] = {}
    for block in blocks.values():
        while isinstance(block, Segment):
            wholes[block.whole], block = block.siblings, block.whole
    with ExitStack() as stack:
        for whole, segments in wholes.items():
            stack.enter_context(routed(whole, partial(_route_segments, whole, segments)))
        yield


def _route_segments(whole: Any, segments: list[Segment], forward: Forward, args: Any, kwargs: Any) -> Any:
    return run_segments(whole, segments, forward, *args, **kwargs)


def run_segments(whole: Any, segments: list[Segment], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or list(whole) != [layer for segment in segments for layer in segment]:  # it has been changed since
        return forward(*args, **kwargs)
    (value,) = args
    for segment in segments:
        value = segment.forward(value)
    return value


def _candidates(parent: nn.Module, prefix: str, taken: Collection[nn.Module]) -> Iterator[Named]:
    for name, child in children_with_weights(parent, prefix):
        if child in taken:
            continue
        if not has_forward(child) or any(module in taken for module in child.modules()):
            yield from _candidates(child, f"{name}.", taken)
        elif _can_save(child):
            yield name, child


def _can_save(module: nn.Module) -> bool:
    is_pytorchs = type(module).forward.__module__.startswith("torch.nn.")
    return not is_pytorchs or isinstance(module, _DEEP_LAYERS) or bool(children_with_weights(module, ""))


def parts_of(name: str, block: nn.Module) -> list[Named]:
    if type(block).forward is nn.Sequential.forward and (segments := _segments(name, block)):
        return segments
    return inner_modules(name, block, ())


def _segments(name: str, whole: Any) -> list[Named]:
    """Each begins at a layer with a weight matrix, so none overwrites its input. There are about √n of them."""
    layers = list(whole)
    starts = [index for index, layer in enumerate(layers) if any(weight.ndim > 1 for weight in layer.parameters())]
    if len(starts) < 2:
        return []
    stride = len(starts) // math.ceil(math.sqrt(len(starts)))
    bounds = list(pairwise([0, *starts[stride::stride], len(layers)]))
    segments = [Segment(*layers[start:stop]) for start, stop in bounds]
    for segment in segments:
        vars(segment).update(whole=whole, siblings=segments)
    return [(f"{name}[{start}:{stop}]", segment) for (start, stop), segment in zip(bounds, segments, strict=True)]


def _distinct(blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """A module that two parents share is one block."""
    names = {block: name for name, block in reversed(list(blocks.items()))}
    return {name: block for name, block in blocks.items() if names[block] == name}
