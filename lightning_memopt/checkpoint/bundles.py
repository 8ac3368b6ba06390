"""A weight together with its optimizer state, so that whatever rearranges the one rearranges the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lightning_memopt.checkpoint.replicas import Replicated
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError


@dataclass(frozen=True)
class Bundle:
    weight: StoredTensor
    state: Mapping[str, Any] = field(default_factory=dict)  # as in `OptimizerState`
    settings: Mapping[str, Any] | None = None  # of its group, if an optimizer has it
    origin: str = ""  # its file, for messages
    caveat: str = ""  # on settings of its group that could not be read

    def map(self, change: Callable[[StoredTensor], StoredTensor]) -> "Bundle":
        state = {key: change(value) if isinstance(value, StoredTensor) else value for key, value in self.state.items()}
        return replace(self, weight=change(self.weight), state=state)


def combined(
    name: str, bundles: Sequence[Bundle], combine: Callable[[list[StoredTensor], str], StoredTensor]
) -> Bundle:
    """Combines the weights, and each moment alike. Step counts must agree."""
    first = bundles[0]
    for other in bundles[1:]:
        if scalars(other.state) != scalars(first.state):
            raise CheckpointError(f"{first.origin} and {other.origin} differ in the step or the moments of {name}.")
    state = {
        key: combine([bundle.state[key] for bundle in bundles], f"{key} of {name}")
        for key, value in first.state.items()
        if isinstance(value, StoredTensor)
    }
    return replace(first, weight=combine([bundle.weight for bundle in bundles], name), state={**first.state, **state})


def compared(name: str, bundles: Sequence[Bundle], advice: str) -> Bundle:
    """One of several replicas. `advice` follows the report of a difference."""
    origins = [bundle.origin for bundle in bundles]

    def compare(copies: list[StoredTensor], what: str) -> StoredTensor:
        return Replicated(what, list(zip(origins, copies, strict=True)), f" {advice}")

    return combined(name, bundles, compare) if len(bundles) > 1 else bundles[0]


def bundled(
    weights: Mapping[str, StoredTensor], optimizers: Sequence[OptimizerState], origin: str = ""
) -> dict[str, Bundle]:
    if len(optimizers) > 1 or not all(optimizer.has_names for optimizer in optimizers):
        raise CheckpointError("Only the state of one optimizer that names its parameters can follow the weights.")
    optimizer = optimizers[0] if optimizers else OptimizerState([])
    settings = {
        name: {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.groups
        for name in group["params"]
    }
    return {
        name: Bundle(weight, optimizer.state.get(name, {}), settings.get(name), origin)
        for name, weight in weights.items()
    }


def distinct_settings(bundles: Mapping[str, Bundle]) -> list[Mapping[str, Any]]:
    distinct: list[Mapping[str, Any]] = []
    for bundle in bundles.values():
        if bundle.settings is not None and bundle.settings not in distinct:
            distinct.append(bundle.settings)
    return distinct


def with_bundles(state: LogicalState, bundles: Mapping[str, Bundle]) -> LogicalState:
    """`state` with these weights and moments. Parameters with equal settings form a group."""
    groups = [
        {**settings, "params": [name for name, bundle in bundles.items() if bundle.settings == settings]}
        for settings in distinct_settings(bundles)
    ]
    # An optimizer counts in place, so the parts of a fused weight must not share their step.
    moments = {
        name: {key: value.clone() if isinstance(value, Tensor) else value for key, value in bundle.state.items()}
        for name, bundle in bundles.items()
        if bundle.state
    }
    weights = {name: bundle.weight for name, bundle in bundles.items()}
    caveats = [caveat for optimizer in state.optimizers for caveat in optimizer.caveats]
    caveats = list(dict.fromkeys(caveats + [bundle.caveat for bundle in bundles.values() if bundle.caveat]))
    return replace(
        state, weights=weights, optimizers=[OptimizerState(groups, moments, True, caveats)] if groups else []
    )


def scalars(state: Mapping[str, Any]) -> dict[str, str | None]:
    """What all shards of one parameter's state agree on: its keys, and such values as the step."""
    return {key: None if isinstance(value, StoredTensor) else repr(value) for key, value in state.items()}
