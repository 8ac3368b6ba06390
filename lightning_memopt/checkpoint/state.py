"""The logical state: what a checkpoint means, whatever its layout."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class OptimizerState:
    """An optimizer's `state_dict`, with parameter names for positions.

    In `state[name]`, what has an element for each of the parameter's is a `StoredTensor`. Step counts and other
    scalars are themselves.
    """

    groups: list[dict[str, Any]]
    state: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def names(self) -> list[list[str]]:
        return [group["params"] for group in self.groups]
