"""From the part of the model that each rank has to the whole."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint.bundles import Bundle, bundled, compared, with_bundles
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import experts, names, ownership, rows, vocabulary
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError, ConfigurationError, listed

VERSION = 3.0
CARRIED_OVER = ("iteration", "opt_param_scheduler", "num_floating_point_operations_so_far")

_FUSED = re.compile(r".*\.(?P<query>query_)?key_value\.(weight|bias)")


def merged(chunks: Sequence[Sequence[Model]], version: Any, args: Args, hints: Hints) -> Model:
    """`chunks` are in the order of the forward pass. Each has its parts in the order of their ranks."""
    if version not in (0, 1) and not (isinstance(version, int | float) and 2 <= version < VERSION + 1):
        raise CheckpointError(f"its checkpoint_version {version!r} is not known.")
    copies: dict[str, list[Bundle]] = {}
    layers: Counter[str] = Counter()
    for parts in chunks:
        own = names.layers(name for part in parts for name in part)
        if gaps := sorted(f"{stack}.{n - 1}" for stack, n in own if n and (stack, n - 1) not in own):
            raise CheckpointError(f"{next(iter(parts[0].values())).origin} lacks {listed(gaps)}.")
        parts = [_renumbered(part, layers) for part in parts]
        if version < 2:
            parts = [_with_current_attention(part, version, args, len(parts)) for part in parts]
        for name, holders in _holders(parts).items():
            shards = [part[name] for part in holders]
            copies.setdefault(name, []).append(hints.joined(name, shards, names.known_rule(name, holders[0])))
        layers.update(stack for stack, _ in own)
    if (expected := args.get("num_layers")) and expected not in layers.values():
        raise CheckpointError(f"its model has {expected} layers, and its files hold {max(layers.values(), default=0)}.")
    _tie_output(copies, args, is_pipelined=len(chunks) > 1)
    advice = "Its pipeline stages have drifted apart, or are from different runs."
    model = {name: compared(name, bundles, advice) for name, bundles in copies.items()}
    experts.require_all(model, args)
    return names.in_module_order(model) if any(map(names.EXPERT.fullmatch, model)) else model


def shard(name: str, model: Model, rank: int, tp: int, hints: Hints) -> Bundle:
    """Returns what a tensor-parallel rank has of a weight of the merged `model`."""
    bundle = model[name]
    rule = hints.rule(name, bundle.weight.shape, names.known_rule(name, model)) if tp > 1 else None
    if not isinstance(rule, Split):
        return bundle
    if not rule.divides(bundle.weight.shape, tp):
        raise CheckpointError(f"{name} of shape {list(bundle.weight.shape)} does not divide among {tp} ranks.")
    return bundle.map(partial(rule.cut, rank=rank, size=tp))


def _holders(parts: Sequence[Model]) -> dict[str, list[Model]]:
    """Returns the parts that have each name. The experts have a tensor-parallel size of their own."""
    holders: dict[str, list[Model]] = {}
    for part in parts:
        for name in part:
            holders.setdefault(name, []).append(part)
    for of_experts in (False, True):
        counts = {name: len(own) for name, own in holders.items() if bool(names.EXPERT.fullmatch(name)) == of_experts}
        most = max(counts.values(), default=0)
        if odd := sorted(name for name, count in counts.items() if count < most):
            raise CheckpointError(f"only some of its tensor-parallel ranks have {listed(odd)}.")
    return holders


def logical_state(
    format: str, model: Model, saved: Mapping[str, Any], args: Args, hints: Hints, **rest: Any
) -> LogicalState:
    """`saved` is what rank 0 wrote beside its model. Random states are left behind: they belong to one topology."""
    model, args = vocabulary.unpadded(model, args, size_is_given="vocab_size" in hints.args)
    trainer = {key: saved[key] for key in CARRIED_OVER if saved.get(key) is not None}
    optimizer = ownership.chained(saved.get("optimizer"))[0]
    if isinstance(optimizer, dict) and (scaler := optimizer.get("grad_scaler")):
        trainer["grad_scaler"] = scaler
    trainer |= {"args": args.for_topology(1, 1), "checkpoint_version": VERSION}
    step = saved.get("iteration") if type(saved.get("iteration")) is int else None
    return with_bundles(LogicalState.of(format, {}, trainer, step=step, **rest), model)


def with_arguments(state: LogicalState, hints: Hints, path: Path) -> LogicalState:
    """For a file that was merged from a checkpoint of Megatron, and may lack the same arguments."""
    if Args.of_state(state) is None:
        raise ConfigurationError(f"{path} is not from Megatron, so it takes none of Megatron's arguments.")
    model, args = bundled(state.weights, state.optimizers), Args.of_file(state.trainer, hints.args)
    model, args = vocabulary.unpadded(model, args, size_is_given="vocab_size" in hints.args)
    return with_bundles(replace(state, trainer=state.trainer | {"args": args}), model)


def _renumbered(model: Model, earlier: Mapping[str, int]) -> Model:
    """Each chunk numbers its layers from 0, and chunks may be of any size."""

    def rename(name: str) -> str:
        match = names.LAYER.fullmatch(name)
        return f"{match['stack']}.{int(match['number']) + earlier[match['stack']]}.{match['rest']}" if match else name

    return {rename(name): bundle for name, bundle in model.items()}


def _with_current_attention(model: Model, version: float, args: Args, tp: int) -> Model:
    reordered = {
        name: bundle.map(
            partial(
                rows.in_current_order,
                version=version,
                heads=args.heads // tp,
                parts=2 + bool(match["query"]),
                name=name,
            )
        )
        for name, bundle in model.items()
        if (match := _FUSED.fullmatch(name))
    }
    return model | reordered


def _tie_output(copies: dict[str, list[Bundle]], args: Args, *, is_pipelined: bool) -> None:
    """The last stage has a copy of an embedding that is tied to the output layer."""
    embedding = next(filter(names.EMBEDDING.fullmatch, copies), None)
    if embedding and names.OLDER_TIED_OUTPUT in copies:
        copies[embedding] += copies.pop(names.OLDER_TIED_OUTPUT)
    elif embedding and is_pipelined and names.OUTPUT in copies:
        args.require("untie_embeddings_and_output_weights")
        if not args.is_on("untie_embeddings_and_output_weights"):
            copies[embedding] += copies.pop(names.OUTPUT)
