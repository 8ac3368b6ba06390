"""The distributed optimizer's `dp_reshardable` state: for each model-parallel rank, flat buckets without names.

A bucket has that rank's shards of the parameters in reverse order. Their float32 masters show which they are.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import torch

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import merging, names, ownership
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.groups import Groups
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.megatron.ownership import Unproven
from lightning_memopt.checkpoint.tensors import StoredTensor, leading, raw_bytes

KEY = re.compile(
    r"(?P<buffer>(?:chained_\d+\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_\d+\.dtype_.+)"
    r"\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)

_HEAD = 8  # elements by which a shard is looked up

_Bucket = dict[str, StoredTensor]


def trained(model: Model, tensors: Mapping[str, StoredTensor], groups: Groups, args: Args, hints: Hints) -> Model:
    """`model` is whole, padded and in the order of its modules. `tensors` are by keys that fit `KEY`."""
    if args.lacking(["tensor_model_parallel_size"]):
        raise Unproven("it is in flat buckets, which take --arg tensor_model_parallel_size=N to be read")
    buffers: dict[tuple[str, int], dict[int, _Bucket]] = {}
    for match in filter(None, map(KEY.fullmatch, tensors)):
        buckets = buffers.setdefault((match["buffer"], int(match["rank"])), {})
        buckets.setdefault(int(match["bucket"]), {})[match["kind"]] = tensors[match[0]]
    shards = _Shards(model, args, hints)
    found: dict[str, dict[int, Bundle]] = {}
    for (_, rank), buckets in buffers.items():
        for name, state in shards.within([buckets[number] for number in sorted(buckets)], rank):
            master, own = state.pop("param"), rank % shards.count(name)
            bundle = replace(model[name], origin=f"the optimizer's state of rank {rank}")
            bundle = ownership.trained(bundle, master, state, *groups.of(name, master.shape))
            is_new = found.setdefault(name, {}).setdefault(own, bundle) is bundle
            if not is_new and not names.EMBEDDING.fullmatch(name):  # of which the last stage has a copy
                raise Unproven(f"it is in flat buckets, and two of their masters equal {name}")
    if partly := [name for name, by_rank in found.items() if len(by_rank) != shards.count(name)]:
        raise Unproven(f"it is in flat buckets, and only some tensor-parallel ranks have {partly[0]} in theirs")
    return model | {
        name: hints.joined(name, [by_rank[rank] for rank in sorted(by_rank)], names.known_rule(name, model))
        for name, by_rank in found.items()
    }


class _Shards:
    """The weights as each rank had them."""

    def __init__(self, model: Model, args: Args, hints: Hints) -> None:
        self._model, self._hints = model, hints
        self._order = {name: place for place, name in enumerate(ownership.parameters_of(model))}
        self._tp = args.size("tensor_model_parallel_size")
        self._expert_tp = args.size("expert_tensor_parallel_size", self._tp)
        self._ep = args.size("expert_model_parallel_size", 1)
        self._by_head = cache(self._index)

    def count(self, name: str) -> int:
        return self._expert_tp if names.EXPERT.fullmatch(name) else self._tp

    def within(self, buckets: list[_Bucket], rank: int) -> Iterator[tuple[str, _Bucket]]:
        """Of equal weights, such as norms that are still all ones, it is the one that the order leads to."""
        before = len(self._order)
        for bucket in buckets:
            start = 0
            while start < bucket["param"].numel:
                fitting = dict(self._at(bucket["param"], start, rank))
                earlier = [name for name in fitting if self._order[name] < before and self._may_have(rank, name)]
                if not (name := max(earlier, key=self._order.__getitem__, default=None) or next(iter(fitting), None)):
                    raise Unproven("it is in flat buckets, whose float32 masters are not the model's weights")
                before = before if names.EMBEDDING.fullmatch(name) else self._order[name]
                yield name, {kind: _part(flat, start, fitting[name]) for kind, flat in bucket.items()}
                start += fitting[name].numel + -fitting[name].numel % ownership.ALIGNMENT

    def _may_have(self, rank: int, name: str) -> bool:
        """Experts that began as copies of one MLP may still be equal."""
        if not (match := names.EXPERT.fullmatch(name)):
            return True
        total = self._model[f"{match['mlp']}.{names.ROUTER}"].weight.shape[0]
        return int(match["number"]) * self._ep // total == rank // self._expert_tp % self._ep

    def _at(self, masters: StoredTensor, start: int, rank: int) -> Iterator[tuple[str, StoredTensor]]:
        head = masters.read_flat(start, min(start + _HEAD, masters.numel))
        for (dtype, length), by_head in self._by_head(rank % self._tp, rank % self._expert_tp).items():
            for name, shard in by_head.get(bytes(raw_bytes(head[:length].to(dtype))), ()):
                if start + shard.numel <= masters.numel and ownership.is_master_of(_part(masters, start, shard), shard):
                    yield name, shard

    def _index(
        self, rank: int, expert_rank: int
    ) -> dict[tuple[torch.dtype, int], dict[bytes, list[tuple[str, StoredTensor]]]]:
        index: dict[tuple[torch.dtype, int], dict[bytes, list[tuple[str, StoredTensor]]]] = {}
        for name in self._order:
            own = expert_rank if names.EXPERT.fullmatch(name) else rank
            shard = merging.shard(name, self._model, own, self.count(name), self._hints).weight
            if length := min(_HEAD, shard.numel):
                head = bytes(raw_bytes(shard.read_flat(0, length)))
                index.setdefault((shard.dtype, length), {}).setdefault(head, []).append((name, shard))
        return index


def _part(flat: StoredTensor, start: int, like: StoredTensor) -> StoredTensor:
    return leading(flat, like.shape, "a bucket", start)
