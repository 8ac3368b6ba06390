"""Which modules are the blocks."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_memopt.errors import ConfigurationError, listed

Selector = type[nn.Module] | str
Named = tuple[str, nn.Module]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, selectors: Sequence[Selector] | None = None) -> dict[str, nn.Module]:
    """The blocks by name, in the model's order. None lies inside another, and a shared one appears once."""
    found = _selected(model, selectors) if selectors else list(_repeated(model, "")) or list(_whole(model, ""))
    inner = {child for _, block in found for child in block.modules() if child is not block}
    blocks: dict[nn.Module, str] = {}
    for name, block in found:
        if block not in inner:
            blocks.setdefault(block, name)
    return {name: block for block, name in blocks.items()}


def _selected(model: nn.Module, selectors: Sequence[Selector]) -> list[Named]:
    candidates = [(name, module) for name, module in model.named_modules() if name and has_forward(module)]
    for selector in selectors:
        if not any(_matches(selector, *candidate) for candidate in candidates):
            raise ConfigurationError(
                f"`layers` has {selector!r}, which matches no module with a forward. Give a module class or a glob "
                f"over the names of `named_modules()`, or leave `layers` unset to use {listed(find_blocks(model))}."
            )
    return [candidate for candidate in candidates if any(_matches(selector, *candidate) for selector in selectors)]


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    return fnmatchcase(name, selector) if isinstance(selector, str) else isinstance(module, selector)


def _repeated(parent: nn.Module, prefix: str) -> Iterator[Named]:
    children = children_with_weights(parent, prefix)
    kinds = Counter(type(child) for _, child in children if _is_composite(child))
    in_container = isinstance(parent, _CONTAINERS)
    is_stack = in_container and kinds.total() > 1 and (not has_forward(parent) or max(kinds.values()) > 1)
    for name, child in children:
        has_twin = kinds[type(child)] > 1 and not isinstance(child, _CONTAINERS)
        if _is_declared_block(child) or (in_container and has_twin):
            yield name, child
        elif inner := list(_repeated(child, f"{name}.")):
            yield from inner
        elif has_twin or (is_stack and _is_composite(child)):
            yield name, child


def _whole(parent: nn.Module, prefix: str) -> Iterator[Named]:
    """The networks that a LightningModule holds: a training step may call them without its `forward`."""
    for name, child in children_with_weights(parent, prefix):
        if has_forward(child):
            yield name, child
        else:
            yield from _whole(child, f"{name}.")


def children_with_weights(parent: nn.Module, prefix: str) -> list[Named]:
    return [
        (prefix + name, child)
        for name, child in parent.named_children()
        if name != "parametrizations"
        and not isinstance(child, nn.ParameterList | nn.ParameterDict)
        and next(child.parameters(), None) is not None
    ]


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _is_composite(module: nn.Module) -> bool:
    return has_forward(module) and bool(children_with_weights(module, ""))


def _is_declared_block(module: nn.Module) -> bool:
    """Hugging Face marks its blocks with a base class."""
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)
