"""Applies rules to a model's names, and checks the result before anything is changed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import nn

from lightning_memopt.blocks.discovery import has_forward
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.parallel.placements import marked_split
from lightning_memopt.parallel.tensor import lora
from lightning_memopt.parallel.tensor.known_models import known_rules
from lightning_memopt.parallel.tensor.rules import (
    DROPOUTS,
    Rule,
    Style,
    UndividedError,
    can_split_vocabulary,
    is_transposed,
    targets,
)

_COLUMNS = (Style.COLUMN, Style.GATHERED_COLUMN)
_ROWS = (Style.ROW, Style.SCATTERED_ROW)
_LARGEST_LISTED = 16
_LEFT_SPLIT = "is split already, as a run that fails leaves it. Build the model again."


@dataclass
class SplitPlan:
    layers: dict[nn.Module, Rule] = field(default_factory=dict)  # those that get another forward
    splits: dict[nn.Parameter, Split] = field(default_factory=dict)
    vocabularies: set[nn.Parameter] = field(default_factory=set)  # of those, the embeddings and heads
    # Replicated weights with partial gradients, by the module in whose forward that is so. None stands for anywhere.
    shared: dict[nn.Module | None, set[nn.Parameter]] = field(default_factory=dict)
    counts: dict[tuple[nn.Module, str], int] = field(default_factory=dict)  # attributes, with their undivided values


def make_plan(model: nn.Module, globs: Mapping[str, Rule] | None, size: int, *, even: bool = False) -> SplitPlan:
    """An `even` plan gives all ranks parts of one size, as DeepSpeed needs. It leaves the vocabulary whole."""

    def divides(other: int) -> bool:
        with suppress(ConfigurationError):
            return bool(_plan(model, globs, other, even))
        return False

    try:
        return _plan(model, globs, size, even)
    except UndividedError as error:
        sizes = ", ".join(map(str, [1, *filter(divides, range(2, _LARGEST_LISTED + 1))]))
        raise ConfigurationError(f"tensor_parallel={size} does not divide {error}. Sizes that do: {sizes}.") from None


def _plan(model: nn.Module, globs: Mapping[str, Rule] | None, size: int, even: bool) -> SplitPlan:
    named = dict(targets(model))
    rules = _matching(named, globs) if globs else known_rules(model, size)
    plan = SplitPlan(shared={None: {each for each in model.parameters() if getattr(each, "sequence_parallel", False)}})
    splits, shared = dict[str, Split](), dict[str, set[nn.Parameter]]()
    for name, rule in chain(*(lora.inner_rules(outer, named[outer], rules[outer]) for outer in rules)):
        target = named[name]
        if rule.style is Style.DIVIDE:
            if target % size:
                raise UndividedError(f"{name}={target}")
            owner, _, attribute = name.rpartition(".")
            plan.counts[model.get_submodule(owner), attribute] = target
        elif rule.style is Style.SHARED:
            shared[name] = set(target.parameters() if isinstance(target, nn.Module) else [target])
        elif rule.style is Style.VOCABULARY:
            plan.vocabularies |= set() if even else {_vocabulary(name, target, size)}
        elif isinstance(target, nn.Parameter):
            splits[name] = Split(target.ndim - 1 if rule.style in _ROWS else 0, rule.parts)
        else:
            plan.layers[target] = rule
            splits |= {} if rule.style in DROPOUTS else _of_layer(name, target, rule)
    for name, split in splits.items():
        _check(name, named[name], split, size)
        plan.splits[named[name]] = split
    for name, weights in shared.items():
        if weights := weights - plan.shared[None]:
            plan.shared.setdefault(_user_of(name, named, plan), set()).update(weights)
    _require_ties_agree(model, plan, splits)
    if not (plan.splits or (globs and plan.vocabularies) or any(map(marked_split, model.parameters()))):
        raise ConfigurationError(
            f"tensor_parallel={size} finds nothing to split in {type(model).__name__}. Name its column and row layers "
            "in `tensor_parallel_plan`."
        )
    plan.splits |= {weight: Split(0) for weight in model.parameters() if weight in plan.vocabularies}
    return plan


def _matching(named: Mapping[str, Any], globs: Mapping[str, Rule]) -> dict[str, Rule]:
    """Returns the rule for each name that a glob matches. Of several globs that match, the last counts."""
    rules: dict[str, Rule] = {}
    for glob, rule in globs.items():
        is_count = rule.style is Style.DIVIDE
        names = [
            name for name, target in named.items() if fnmatchcase(name, glob) and (type(target) is int) == is_count
        ]
        if not names:
            raise ConfigurationError(
                f"`tensor_parallel_plan` has {glob!r}, which matches no "
                f"{'integer attribute' if is_count else 'module or parameter'} of the LightningModule."
            )
        rules |= dict.fromkeys(names, rule)
    return rules


def _user_of(name: str, named: Mapping[str, Any], plan: SplitPlan) -> nn.Module | None:
    """Returns a shared module itself, and for a parameter the smallest module around it with a column and a row."""
    for depth in range(name.count(".") + 1):
        module = named[name.rsplit(".", depth)[0]]
        if isinstance(module, nn.Module) and has_forward(module) and "forward" not in vars(module):
            styles = {plan.layers[each].style for each in module.modules() if each in plan.layers}
            if not depth or {Style.COLUMN, Style.ROW} <= styles:
                return module
    return None


def _of_layer(name: str, module: Any, rule: Rule) -> dict[str, Split]:
    transposed = is_transposed(module)
    is_plain = transposed or type(module).forward is nn.Linear.forward
    if not is_plain or "forward" in vars(module) or not isinstance(module.weight, nn.Parameter):
        raise ConfigurationError(
            f"tensor_parallel can split an nn.Linear or a Conv1D with its own forward and weight, but {name} is a "
            f"{type(module).__name__}. Pass a `tensor_parallel_plan` without it."
        )
    if module.weight.shape != ((module.nx, module.nf) if transposed else (module.out_features, module.in_features)):
        raise ConfigurationError(f"{name} {_LEFT_SPLIT}")
    if rule.style in _ROWS:
        return {f"{name}.weight": Split(0 if transposed else 1)}
    if rule.style not in _COLUMNS:
        return {}
    bias = {} if module.bias is None else {f"{name}.bias": Split(0, rule.parts)}
    return {f"{name}.weight": Split(1 if transposed else 0, rule.parts), **bias}


def _vocabulary(name: str, target: Any, size: int) -> nn.Parameter:
    weight = getattr(target, "weight", target)
    if not can_split_vocabulary(target) or marked_split(weight):
        raise ConfigurationError(
            f'`tensor_parallel_plan` has "vocabulary" for {name}, a {type(target).__name__}. That needs a matrix, an '
            "nn.Linear, or an nn.Embedding without `sparse`, `max_norm` and `scale_grad_by_freq`."
        )
    if len(weight) != getattr(target, "num_embeddings", getattr(target, "out_features", len(weight))):
        raise ConfigurationError(f"{name} {_LEFT_SPLIT}")
    if len(weight) < size:
        raise UndividedError(f"the {len(weight)} rows of {name}")
    return weight


def _check(name: str, weight: nn.Parameter, split: Split, size: int) -> None:
    if marked_split(weight):
        raise ConfigurationError(
            f"{name} is split by Megatron's marks already. Leave it out of `tensor_parallel_plan`."
        )
    parts = f", in parts of {split.parts}," if len(split.parts) > 1 else ""
    if not split.divides(weight.shape, size):
        raise UndividedError(f"dimension {split.dim}{parts} of {name} {list(weight.shape)}")


def _require_ties_agree(model: nn.Module, plan: SplitPlan, splits: Mapping[str, Split]) -> None:
    """Raises unless every module that holds a tied weight expects the same tensor-parallel shard of it."""
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight in plan.splits and (splits.get(name) != plan.splits[weight] or weight in plan.vocabularies):
                tied = (name for name, other in model.named_parameters(remove_duplicate=False) if other is weight)
                raise ConfigurationError(
                    f"{listed(tied)} are one weight, so `tensor_parallel_plan` must split all alike, or none."
                )
