"""Puts a plan in the user's terms."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_memopt.budget.plan import MODES, WHOLE, Plan, Sharding
from lightning_memopt.device.footprint import MIB, size

ACCUMULATION_CAVEAT = (
    "but it learns the same only if no sample's loss depends on the others, unlike in-batch negatives and batch norm"
)


def described(plan: Plan) -> str:
    counts = Counter(plan.recompute.values())
    modes = ", ".join(f'"{mode}" for {counts[mode]}' for mode in MODES if counts[mode])
    parts = [
        f"recompute {modes} of {counts.total()} blocks" if counts else "no blocks",
        described_sharding(plan.sharding),
    ]
    parts += [f"the update {plan.sharding.update}"] if plan.sharding.update != WHOLE else []
    parts += [f"{size(plan.offloaded)} of activations offloaded"] if plan.offloaded else []
    parts += [f"the loss in pieces of {plan.loss_rows} tokens"] if plan.loss_rows else []
    return "; ".join(parts)


def described_sharding(sharding: Sharding) -> str:
    kept = f", but for {size(sharding.resident)} of the state" * bool(sharding.resident)
    stage = f"ZeRO stage {sharding.stage}{' within groups' * sharding.is_grouped}"
    return stage + f'; offload "{sharding.offload}"{kept}' * bool(sharding.offload)


def as_python(arguments: Mapping[str, Any]) -> str:
    """The call that builds the strategy. What is None is left out."""
    written = {name: json.dumps(value) if isinstance(value, str) else repr(value) for name, value in arguments.items()}
    return f"MemOptStrategy({', '.join(f'{name}={text}' for name, text in written.items() if text != 'None')})"


def as_budget(count: int) -> str:
    """The shortest `memory_budget` that is no less."""
    return f"{-(-count * 10 // 2**30) / 10:.12g}GiB" if count > 10 * 2**30 else f"{-(-count // MIB)}MiB"
