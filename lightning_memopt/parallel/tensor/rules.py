"""Defines what a tensor-parallel plan can say about a module, a parameter or an attribute."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import nn

from lightning_memopt.errors import ConfigurationError


class Style(Enum):
    COLUMN = auto()  # each rank computes some of the output features
    ROW = auto()  # each rank has some of the input features, and the results are summed
    SHARED = auto()  # replicated weights that act on sharded activations, so their gradients are all-reduced
    DIVIDE = auto()  # an integer attribute, such as a count of heads
    VOCABULARY = auto()  # each rank has some rows of an embedding or a head
    # Only in the plans of Hugging Face:
    GATHERED_COLUMN = auto()  # a column whose output is all-gathered
    SCATTERED_ROW = auto()  # a row whose input is the full tensor
    SHARED_TAIL = auto()  # a replicated layer, the second of whose two outputs goes to every rank's heads
    # Only within LoRA's layers:
    COLUMN_DROPOUT = auto()  # of a column's input, with one mask for all ranks
    ROW_DROPOUT = auto()  # of a row's input, with this rank's share of the mask that one device would draw


DROPOUTS = (Style.COLUMN_DROPOUT, Style.ROW_DROPOUT)


class UndividedError(ConfigurationError):
    """Names what the size of the group does not divide."""


@dataclass(frozen=True)
class Rule:
    style: Style
    parts: tuple[int, ...] = (1,)  # the relative sizes of fused outputs


_FOR_USERS = (Style.COLUMN, Style.ROW, Style.VOCABULARY, Style.SHARED, Style.DIVIDE)
_BY_NAME = {style.name.lower(): Rule(style) for style in _FOR_USERS}


def parse(plan: Any) -> dict[str, Rule]:
    """Returns the rules of the user's `tensor_parallel_plan`, by glob."""
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(glob, str) for glob in plan):
        raise ConfigurationError(
            f'tensor_parallel_plan={plan!r} is not valid. Give a dict such as {{"*.up": "column", "*.down": "row"}}.'
        )
    return {glob: _rule(glob, value) for glob, value in plan.items()}


def _rule(glob: str, value: Any) -> Rule:
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if isinstance(value, Sequence) and value and all(type(part) is int and part > 0 for part in value):
        return Rule(Style.COLUMN, tuple(value))
    raise ConfigurationError(
        f"`tensor_parallel_plan` has {value!r} for {glob!r}. Use one of {', '.join(map(repr, _BY_NAME))}, or for a "
        "fused column the relative sizes of its parts, such as (1, 1, 1)."
    )


def targets(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields everything that a rule can name: modules, their parameters and their integer attributes."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if prefix:
            yield prefix, module
        integers = ((name, value) for name, value in vars(module).items() if type(value) is int)
        for name, value in (*module.named_parameters(recurse=False), *integers):
            yield f"{prefix}.{name}".lstrip("."), value


def can_split_vocabulary(target: Any) -> bool:
    if isinstance(target, nn.Embedding) and (target.sparse or target.scale_grad_by_freq or target.max_norm is not None):
        return False
    weight = target.weight if isinstance(target, nn.Embedding | nn.Linear) else target
    return type(weight) is nn.Parameter and weight.ndim == 2 and weight.is_floating_point()


def is_transposed(module: nn.Module) -> bool:
    """Returns whether the module is Hugging Face's `Conv1D`, a linear layer whose weight is (in, out)."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
