"""What the user knows about a checkpoint and its files do not say."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from lightning_memopt.checkpoint.bundles import Bundle, combined, compared
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.errors import CheckpointError, ConfigurationError, listed

Rule = Split | Literal["replicated", "first"]
Splits = Mapping[str, str | int]

WEIGHTS_ALONE = "Pass --no-optimizer, or optimizer=False, to take the weights alone."

_SYNTAX = "a dimension such as 0 or -1, one with its fused parts such as 0:1,1, `replicated` or `first`"


@dataclass(frozen=True)
class Hints:
    rules: dict[str, Rule] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    model_key: str | None = None
    needs_optimizer: bool = True

    @classmethod
    def of(
        cls, splits: Splits | None, megatron_args: Mapping[str, Any] | None, model_key: str | None = None
    ) -> "Hints":
        for option, value in (("splits", splits), ("megatron_args", megatron_args)):
            if not isinstance(value, Mapping | None):
                raise ConfigurationError(f"{option}={value!r} is not a dict.")
        if not isinstance(model_key, str | None):
            raise ConfigurationError(f"model_key={model_key!r} is not a string.")
        rules = {glob: _parsed(glob, rule) for glob, rule in (splits or {}).items()}
        return cls(rules, dict(megatron_args or {}), model_key)

    def rule(self, name: str, shape: Sequence[int], known: Rule | None) -> Rule:
        """The user's first rule that fits `name`, else the `known` one."""
        rule = next((rule for glob, rule in self.rules.items() if fnmatchcase(name, glob)), known)
        if rule is None:
            raise CheckpointError(
                f"nothing says how {name} of shape {list(shape)} is split among tensor-parallel ranks. Give a rule "
                f"with --split 'GLOB=RULE', or splits={{GLOB: RULE}}: {_SYNTAX}."
            )
        return replace(rule, dim=rule.dim + len(shape)) if isinstance(rule, Split) and rule.dim < 0 else rule

    def joined(self, name: str, shards: Sequence[Bundle], known: Rule | None) -> Bundle:
        if len(shards) == 1:
            return shards[0]
        rule = self.rule(name, shards[0].weight.shape, known)
        if isinstance(rule, Split):
            return combined(name, shards, rule.join)
        advice = f"To take the first, pass --split '{name}=first', or splits={{'{name}': 'first'}}."
        return compared(name, shards, advice) if rule == "replicated" else shards[0]

    def refuse_model_key(self) -> None:
        if self.model_key is not None:
            raise ConfigurationError("This checkpoint has only one place for a model, so it takes no model key.")

    def require_fitting(self, names: Collection[str]) -> None:
        """A misspelt glob would leave its tensors to another rule."""
        if idle := [glob for glob in self.rules if not any(fnmatchcase(name, glob) for name in names)]:
            raise ConfigurationError(f"The rule for {listed(idle)} fits none of {listed(names)}.")


def _parsed(glob: str, rule: str | int) -> Rule:
    if rule == "replicated":
        return "replicated"
    if rule == "first":
        return "first"
    if not (match := re.fullmatch(r"(-?\d+)(?::([1-9]\d*(?:,[1-9]\d*)*))?", str(rule))):
        raise ConfigurationError(f"The rule {rule!r} for {glob} is not valid. Give {_SYNTAX}.")
    return Split(int(match[1]), tuple(map(int, (match[2] or "1").split(","))))
