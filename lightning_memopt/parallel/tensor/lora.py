"""Splits PEFT's LoRA layers along with the layers that they adapt."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.tensor.rules import Rule, Style

# For each style, the factor that takes it too, and what the dropout before the first factor becomes.
_ADAPTED = {
    Style.COLUMN: ("lora_B", Style.COLUMN_DROPOUT),
    Style.ROW: ("lora_A", Style.ROW_DROPOUT),
    Style.SHARED_TAIL: ("lora_B", Style.COLUMN_DROPOUT),
}


def inner_rules(name: str, target: Any, rule: Rule) -> Iterator[tuple[str, Rule]]:
    """Yields the rules for the modules of a LoRA layer, and for anything else the rule itself."""
    kind = type(target)
    if kind.__module__.startswith("peft.") and kind.__name__ == "ModulesToSaveWrapper":
        copies = (f"{name}.modules_to_save.{adapter}" for adapter in target.modules_to_save)
        yield from ((each, rule) for each in (f"{name}.original_module", *copies))
        return
    if not (kind.__module__.startswith("peft.") and hasattr(target, "base_layer")) or rule.style is Style.SHARED:
        yield name, rule
        return
    yield f"{name}.base_layer", rule
    if rule.style not in _ADAPTED:  # its input and its output are whole
        return
    variants = [type(each).__name__ for each in getattr(target, "lora_variant", {}).values()]
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or variants:
        raise ConfigurationError(
            f"tensor_parallel can split PEFT's plain LoRA, but {name} is a {kind.__module__}.{kind.__name__}"
            f"{''.join(f' with {each}' for each in variants[:1])}. Use plain LoRA, or `zero_stage=3` instead."
        )
    factor, dropout = _ADAPTED[rule.style]
    for adapter in target.lora_A:
        yield f"{name}.{factor}.{adapter}", rule
        if not isinstance(target.lora_dropout[adapter], nn.Identity):
            yield f"{name}.lora_dropout.{adapter}", Rule(dropout)
