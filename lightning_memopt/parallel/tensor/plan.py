"""Applies rules to a model's names, and checks the result before anything is changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.parallel.tensor.known_models import known_rules
from lightning_memopt.parallel.tensor.placements import marked_split
from lightning_memopt.parallel.tensor.rules import Rule, Style, is_transposed, targets

_COLUMNS = (Style.COLUMN, Style.GATHERED_COLUMN)
_ROWS = (Style.ROW, Style.SCATTERED_ROW)


@dataclass
class SplitPlan:
    layers: dict[nn.Module, Rule] = field(default_factory=dict)  # those that get another forward
    splits: dict[nn.Parameter, Split] = field(default_factory=dict)
    shared: dict[nn.Parameter, None] = field(default_factory=dict)  # replicated, with partial gradients
    counts: dict[tuple[nn.Module, str], int] = field(default_factory=dict)  # attributes, with their undivided values


def make_plan(model: nn.Module, globs: Mapping[str, Rule] | None, size: int) -> SplitPlan:
    named = dict(targets(model))
    rules = _matching(named, globs) if globs else known_rules(model, size)
    plan = SplitPlan(
        shared={weight: None for weight in model.parameters() if getattr(weight, "sequence_parallel", False)}
    )
    splits: dict[str, Split] = {}
    for name, rule in rules.items():
        target = named[name]
        if rule.style is Style.DIVIDE:
            owner, _, attribute = name.rpartition(".")
            _require(target % size == 0, f"tensor_parallel={size} does not divide {name}={target}")
            plan.counts[model.get_submodule(owner), attribute] = target
        elif rule.style is Style.SHARED:
            plan.shared |= dict.fromkeys(target.parameters() if isinstance(target, nn.Module) else [target])
        elif isinstance(target, nn.Parameter):
            splits[name] = Split(target.ndim - 1 if rule.style in _ROWS else 0, rule.parts)
        else:
            plan.layers[target] = rule
            splits |= _of_layer(name, target, rule)
    for name, split in splits.items():
        _check(name, named[name], split, size)
        plan.splits[named[name]] = split
    _require_ties_agree(model, plan, splits)
    if not plan.splits and not any(map(marked_split, model.parameters())):
        raise ConfigurationError(
            f"tensor_parallel={size} finds nothing to split in {type(model).__name__}. Name its column and row layers "
            "in `tensor_parallel_plan`."
        )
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


def _of_layer(name: str, module: Any, rule: Rule) -> dict[str, Split]:
    transposed = is_transposed(module)
    is_plain = transposed or type(module).forward is nn.Linear.forward
    if not is_plain or "forward" in vars(module) or not isinstance(module.weight, nn.Parameter):
        raise ConfigurationError(
            f"tensor_parallel can split an nn.Linear or a Conv1D with its own forward and weight, but {name} is a "
            f"{type(module).__name__}. Pass a `tensor_parallel_plan` without it."
        )
    if module.weight.shape != ((module.nx, module.nf) if transposed else (module.out_features, module.in_features)):
        raise ConfigurationError(f"{name} is split already, as a run that fails leaves it. Build the model again.")
    if rule.style in _ROWS:
        return {f"{name}.weight": Split(0 if transposed else 1)}
    if rule.style not in _COLUMNS:
        return {}
    bias = {} if module.bias is None else {f"{name}.bias": Split(0, rule.parts)}
    return {f"{name}.weight": Split(1 if transposed else 0, rule.parts), **bias}


def _check(name: str, weight: nn.Parameter, split: Split, size: int) -> None:
    if marked_split(weight):
        raise ConfigurationError(
            f"{name} is split by Megatron's marks already. Leave it out of `tensor_parallel_plan`."
        )
    parts = f", in parts of {split.parts}," if len(split.parts) > 1 else ""
    _require(
        split.divides(weight.shape, size),
        f"tensor_parallel={size} does not divide dimension {split.dim}{parts} of {name} {list(weight.shape)}",
    )


def _require_ties_agree(model: nn.Module, plan: SplitPlan, splits: Mapping[str, Split]) -> None:
    """Raises unless every module that holds a tied weight expects the same tensor-parallel shard of it."""
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight in plan.splits and splits.get(name) != plan.splits[weight]:
                tied = (name for name, other in model.named_parameters(remove_duplicate=False) if other is weight)
                raise ConfigurationError(
                    f"{listed(tied)} are one weight, so `tensor_parallel_plan` must split all alike, or none."
                )


def _require(divides: bool, problem: str) -> None:
    if not divides:
        raise ConfigurationError(f"{problem}. Choose a size that does.")
