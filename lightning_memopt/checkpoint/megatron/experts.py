"""Gives the experts of any rank and implementation the names that `SequentialMLP` has without expert parallelism."""

import re
from collections.abc import Iterator
from functools import partial

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.megatron import names
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.tensors import StoredTensor, Strided, leading
from lightning_memopt.errors import CheckpointError

_OF_TRANSFORMER_ENGINE = re.compile(r"(?P<layer>linear_fc[12]\.(?:weight|bias))(?P<number>\d+)")
_SEQUENTIAL = re.compile(r"local_experts\.(?P<number>\d+)\.(?P<layer>.+)")
_ALL_IN_ONE = {"weight1": "linear_fc1.weight", "weight2": "linear_fc2.weight"}  # the older `GroupedMLP`


def renumbered(model: Model, rank: int, size: int) -> Model:
    """Returns the experts in `model`, which is the part of `rank` among `size` expert-parallel ones."""
    found = {}
    for name, bundle in model.items():
        if match := names.OF_EXPERTS.fullmatch(name):
            total, hidden = model[f"{match['mlp']}.{names.ROUTER}"].weight.shape
            for number, layer, expert in _each(match["rest"], bundle, total // size, hidden):
                if total % size or number >= total // size:
                    raise CheckpointError(f"{bundle.origin} does not hold 1/{size} of the {total} experts.")
                found[f"{match['mlp']}.experts.local_experts.{rank * (total // size) + number}.{layer}"] = expert
    return found


def require_all(model: Model, args: Args) -> None:
    """The router has a row for each expert."""
    present: dict[str, set[int]] = {}
    for name in model:
        if match := names.EXPERT.fullmatch(name):
            present.setdefault(match["mlp"], set()).add(int(match["number"]))
    for name, router in model.items():
        if name.endswith(f"mlp.{names.ROUTER}"):
            mlp, total = name.removesuffix(f".{names.ROUTER}"), router.weight.shape[0]
            if len(numbers := present.get(mlp, set())) != total or max(numbers, default=0) >= total:
                raise CheckpointError(f"{mlp} routes to {total} experts, and its files hold {len(numbers)}.")
    held = max(map(len, present.values()), default=0)
    if type(count := args.get("num_experts")) is int and count > 1 and count != held:
        raise CheckpointError(f"its model is a mixture of {count} experts, and its files hold {held or 'none'}.")


def _each(name: str, bundle: Bundle, count: int, hidden: int) -> Iterator[tuple[int, str, Bundle]]:
    if match := _SEQUENTIAL.fullmatch(name) or _OF_TRANSFORMER_ENGINE.fullmatch(name):
        yield int(match["number"]), match["layer"], bundle
        return
    if name not in _ALL_IN_ONE or not count or bundle.weight.numel % (count * hidden):
        raise CheckpointError(f"its experts have the tensor {name}, which is not one of Megatron-Core's.")
    width = bundle.weight.numel // (count * hidden)
    shape = (width, hidden) if name == "weight1" else (hidden, width)
    for number in range(count):
        yield number, _ALL_IN_ONE[name], bundle.map(partial(_transposed_part, number=number, shape=shape))


def _transposed_part(tensor: StoredTensor, number: int, shape: tuple[int, int]) -> StoredTensor:
    """Whatever its shape says, it has the experts end to end, each as `[in, out]`."""
    size = shape[0] * shape[1]
    return Strided(leading(tensor, (size,), "an expert", number * size), shape, [1, shape[0]])
