"""Hugging Face's files have a tensor for each expert, and its live models one for all experts of a layer."""

import re
from collections.abc import Collection
from dataclasses import replace

from lightning_memopt.checkpoint.bundles import Bundle, bundled, combined, with_bundles
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor, joined
from lightning_memopt.errors import CheckpointError

_EXPERT = re.compile(r"(?P<mlp>.*\.mlp)\.experts\.(?P<number>\d+)\.(?P<part>w[123]|(gate|up|down)_proj)\.weight")
_PLACES = {  # the stacked tensor, and the place within an expert's share of it
    **dict.fromkeys(("w1", "gate_proj"), ("gate_up_proj", 0)),
    **dict.fromkeys(("w3", "up_proj"), ("gate_up_proj", 1)),
    **dict.fromkeys(("w2", "down_proj"), ("down_proj", 0)),
}


def stacked(state: LogicalState, live: Collection[str]) -> LogicalState:
    """Returns `state` with its experts as a model has them whose tensors have the names `live`."""
    has_stacks = any(name.endswith(".mlp.experts.gate_up_proj") for name in live)
    renamed = {name: name.replace(".block_sparse_moe.", ".mlp.") for name in state.weights}
    if not has_stacks or not any(map(_EXPERT.fullmatch, renamed.values())):
        return state
    is_named = all(optimizer.has_names for optimizer in state.optimizers)  # else it is the live model's already
    parts: dict[str, dict[tuple[int, int], Bundle]] = {}
    for name, bundle in bundled(state.weights, state.optimizers if is_named else []).items():
        if match := _EXPERT.fullmatch(renamed[name]):
            stack, place = _PLACES[match["part"]]
            parts.setdefault(f"{match['mlp']}.experts.{stack}", {})[int(match["number"]), place] = bundle
        else:
            parts[renamed[name]] = {(-1, 0): bundle}
    result = with_bundles(state, {name: _stack(name, own) for name, own in parts.items()})
    return result if is_named else replace(result, optimizers=state.optimizers)


def _stack(name: str, parts: dict[tuple[int, int], Bundle]) -> Bundle:
    if (-1, 0) in parts:
        return parts[-1, 0]
    count, each = max(parts)[0] + 1, 2 if name.endswith("gate_up_proj") else 1
    if len(parts) != count * each:
        raise CheckpointError(f"The checkpoint has only some of the experts' weights for {name}.")

    def stack(tensors: list[StoredTensor], what: str) -> StoredTensor:
        rows, columns = tensors[0].shape
        return joined(tensors, what, [count, each * rows, columns])

    return combined(name, [parts[place] for place in sorted(parts)], stack)
