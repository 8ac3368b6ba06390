"""Megatron saves optimizer state without names. Its float32 master of a weight shows whose state it is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.megatron import names
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.groups import Groups, settings_of
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.state import step_count
from lightning_memopt.checkpoint.tensors import StoredTensor, leading, raw_bytes

Key = tuple[int, str]  # a virtual stage, and a name in it

MASTERS = "fp32_from_fp16_params"
ALIGNMENT = 64  # of a parameter within its bucket

_PROBE = 256  # elements, at each end and in the middle


class Unproven(Exception):
    """Says why the optimizer's state cannot be given to the parameters."""


def is_master_of(master: StoredTensor, weight: StoredTensor) -> bool:
    return _sample(master, weight.dtype) == _sample(weight, weight.dtype)


def trained(
    bundle: Bundle, master: StoredTensor, state: Mapping[str, Any], group: Mapping[str, Any], caveat: str = ""
) -> Bundle:
    """Fused optimizers count steps in the group."""
    moments = {key: value for key, value in state.items() if key != "step"}
    if any(getattr(moment, "shape", None) != master.shape for moment in moments.values()):
        raise Unproven(f"{bundle.origin} has state of another shape than its parameter")
    step = state.get("step", group.get("step"))
    counted = {"step": step_count(step)} if moments and step is not None else {}
    return replace(bundle, weight=master, state=counted | moments, settings=settings_of(group), caveat=caveat)


def chained(saved: Any) -> list[Any]:
    """Under expert parallelism the experts have an optimizer of their own."""
    if isinstance(saved, dict) and saved and all(type(key) is int for key in saved):
        return [saved[key] for key in sorted(saved)]
    return saved if isinstance(saved, list) and saved else [saved]


def parameters_of(model: Model) -> list[str]:
    return [name for name in model if not name.endswith(names.BUFFERS)]


def with_state_of_rank(
    chunks: Sequence[Model], saved: Any, buffers: Any, args: Args, *, with_dense: bool
) -> list[Model]:
    """`buffers` is its `distrib_optim.pt`, if any. Where expert-parallel ranks share the rest, one has that state."""
    optimizers = chained(saved)
    if len(optimizers) > 2:
        raise Unproven("it is that of several chained optimizers")
    result = [dict(chunk) for chunk in chunks]
    for index, optimizer in enumerate(optimizers):
        is_for_experts, is_alone = index == 1, len(optimizers) == 1
        own = [
            {
                name: b
                for name, b in chunk.items()
                if is_alone or bool(names.OF_EXPERTS.fullmatch(name)) == is_for_experts
            }
            for chunk in chunks
        ]
        if not any(own) or not (is_alone or is_for_experts or with_dense):
            continue
        if buffers is None:
            own = _with_positional_state(own, optimizer)
        else:
            own = _with_distributed_state(own, optimizer, buffers if is_alone else buffers[index], args)
        result = [whole | part for whole, part in zip(result, own, strict=True)]
    return result


def _with_positional_state(chunks: Sequence[Model], saved: Mapping[str, Any]) -> list[Model]:
    """`saved` is the state dict of a rank's mixed-precision optimizer, or of a float32 one."""
    inner: Any = saved.get("optimizer", saved.get("optimizer_state_dict", saved))
    groups, masters = inner["param_groups"], saved.get(MASTERS, saved.get("fp32_from_fp16"))
    if any("params" not in group for group in groups):
        raise Unproven("its moments are in distrib_optim.pt, which is missing")
    if masters and list(map(len, masters)) != [len(group["params"]) for group in groups]:
        raise Unproven("only some of its parameters have a float32 master to tell them by")
    if len(chunks) == 1 and all(chunks[0].keys() >= set(group.get("param_names", [None])) for group in groups):
        owners = [[(0, name) for name in group["param_names"]] for group in groups]
    elif masters:
        owners = _owners(dict(_parameters(chunks)), masters)
    else:
        raise Unproven("it goes by position, with neither names nor float32 masters to tell its parameters by")
    result = [dict(chunk) for chunk in chunks]
    for index, (group, members) in enumerate(zip(groups, owners, strict=True)):
        for place, (position, (chunk, name)) in enumerate(zip(group["params"], members, strict=True)):
            bundle = chunks[chunk][name]
            master = masters[index][place] if masters else bundle.weight
            result[chunk][name] = trained(bundle, master, inner["state"].get(position, {}), group)
    return result


def _with_distributed_state(chunks: Sequence[Model], saved: Any, buffers: Any, args: Args) -> list[Model]:
    """`buffers` has, for each virtual stage, its parameters end to end in reverse order."""
    if not isinstance(buffers, dict) or not buffers.get("buckets_coalesced"):
        raise Unproven("distrib_optim.pt lacks this optimizer's part, or has the older layout in buckets")
    flats = [flat for key, by_dtype in buffers.items() if isinstance(key, int) for flat in by_dtype.values()]
    if len(flats) != sum(map(bool, chunks)):
        raise Unproven("distrib_optim.pt has parameters of several dtypes, and does not say which")
    groups = Groups(saved["optimizer"]["param_groups"], args)
    return [_cut_buffer(chunk, flats.pop(0), groups) if chunk else chunk for chunk in chunks]


def _cut_buffer(model: Model, flat: Mapping[str, Any], groups: Groups) -> Model:
    result, masters = dict(model), flat["param"]
    end = bucket = 0
    for (_, name), weight in reversed(list(_parameters([model]))):

        def cut(source: StoredTensor, start: int, weight: StoredTensor = weight, name: str = name) -> StoredTensor:
            return leading(source, weight.shape, name, start)

        # A parameter starts on a multiple of 64 within its bucket. Where buckets end is not saved.
        aligned = end + (bucket - end) % ALIGNMENT
        starts = [
            start
            for start in {end, aligned}
            if start + weight.numel <= masters.numel and is_master_of(cut(masters, start), weight)
        ]
        if len(starts) != 1:
            raise Unproven(f"the masters in distrib_optim.pt do not show where {name} of {model[name].origin} lies")
        [start] = starts
        state = {key: cut(value, start) for key, value in flat.items() if key not in ("param", "numel_unpadded")}
        result[name] = trained(model[name], cut(masters, start), state, *groups.of(name, weight.shape))
        end, bucket = start + weight.numel, bucket if start == aligned else start
    if end != masters.numel:
        raise Unproven("distrib_optim.pt holds more than the model's parameters")
    return result


def _parameters(chunks: Sequence[Model]) -> Iterator[tuple[Key, StoredTensor]]:
    for index, chunk in enumerate(chunks):
        yield from (((index, name), chunk[name].weight) for name in parameters_of(chunk))


def _owners(weights: Mapping[Key, StoredTensor], masters: Sequence[Sequence[StoredTensor]]) -> list[list[Key]]:
    """Equal weights, such as norms that are still all ones, are told apart by the model's order within one group."""
    dtype = min((weight.dtype for weight in weights.values()), key=lambda dtype: dtype.itemsize)
    candidates: dict[Any, list[Key]] = {}
    for key, weight in weights.items():
        candidates.setdefault(_sample(weight, dtype), []).append(key)
    order = {key: index for index, key in enumerate(weights)}
    owners = []
    for group in masters:
        samples = [_sample(master, dtype) for master in group]
        if any(sample not in candidates for sample in samples):
            raise Unproven("its float32 masters are not the model's weights")
        claimed = {sample: candidates.pop(sample) for sample in set(samples)}
        unused = {sample: iter(keys) for sample, keys in claimed.items()}
        members = [owner for sample in samples if (owner := next(unused[sample], None))]
        is_one_to_one = len(members) == len(samples) == sum(map(len, claimed.values()))
        if not is_one_to_one or (len(claimed) < len(members) and members != sorted(members, key=order.__getitem__)):
            raise Unproven("it goes by position, and several parameters have equal values")
        owners.append(members)
    return owners


def _sample(tensor: StoredTensor, dtype: torch.dtype) -> tuple[torch.Size, bytes]:
    starts = sorted({0, tensor.numel // 2, max(tensor.numel - _PROBE, 0)})
    probes = [tensor.read_flat(start, min(start + _PROBE, tensor.numel)) for start in starts]
    return tensor.shape, bytes(raw_bytes(torch.cat(probes).to(dtype)))
