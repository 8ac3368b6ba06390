"""Moves optimizer state and master weights between DeepSpeed's flat partitions and tensors of the weights' shapes."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.deepspeed import Slice, ZeroEngine
from lightning_memopt.checkpoint.formats.deepspeed_writer import FlatPartition
from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.parallel.layout import FlatCut, Layout
from lightning_memopt.parallel.shard import Shard
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded, with_full_tensors
from lightning_memopt.parallel.zero.interface import Job

Contents = tuple[Tensor, dict[str, Any]]  # master weights, and the optimizer's state for them


class _StateShard(Shard):
    """Looks its elements up each time, since DeepSpeed moves them."""

    find: Callable[[], Tensor]
    is_on_disk: Callable[[], bool]

    @property
    def local(self) -> Tensor:
        return self.find()

    def note_change(self) -> None:
        if self.is_on_disk():
            raise ConfigurationError(
                f"DeepSpeed keeps {self.name} in `offload_path`, where it cannot be changed in place. Assign a new "
                'tensor to `optimizer.state[weight][key]`, or set zero_backend="torch" without `offload_path`.'
            )


class Shards:
    """Holds this rank's shard of the optimizer. It outlives the engine, for a checkpoint saved after `fit`."""

    def __init__(self, engine: ZeroEngine, names: Mapping[nn.Parameter, str], job: Job) -> None:
        self.partitions = engine.partitions
        self._source: ZeroEngine | list[Contents] = engine
        self._names, self._job = names, job
        self._is_more_precise = self.partitions[0].master.dtype != self.partitions[0].slices[0].parameter.dtype
        self._places = {
            each.parameter: (index, each) for index, one in enumerate(self.partitions) for each in one.slices
        }
        spans = job.ranks.data.gather([(each.start, each.stop) for _, each in self._places.values()])
        self.cuts = {
            weight: FlatCut(weight.shape, own, job.ranks.data, job.device)
            for weight, own in zip(self._places, zip(*spans, strict=True), strict=True)
        }
        self.layouts = {weight: Layout.of(job.placements.cut_of(weight), cut) for weight, cut in self.cuts.items()}
        self._tensors: dict[tuple[nn.Parameter, str], ShardedTensor] = {}

    def detach_from_engine(self) -> None:
        """Moves to host memory. State on disk stays there, mapped."""
        contents = []
        for index in range(len(self.partitions)):
            master, state = self._read(index)
            state = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
            contents.append((master.cpu() if self._is_more_precise else torch.empty(0), state))
        self._source = contents
        self.partitions = [replace(partition, master=contents[i][0]) for i, partition in enumerate(self.partitions)]

    def state(self) -> dict[Tensor, dict[str, Any]]:
        """Returns the state as the user's optimizer would hold it."""
        return {
            each.parameter: {
                key: self._sharded(each.parameter, key, value) if _is_per_element(value) else _copied(value)
                for key, value in entries.items()
            }
            for index, partition in enumerate(self.partitions)
            if (entries := self._read(index)[1])
            for each in partition.slices
        }

    def precise(self, weight: nn.Parameter, full: Tensor) -> Tensor:
        """Gives a 16-bit weight the digits of its float32 master, on the first rank."""
        if not self._is_more_precise or weight not in self._places:
            return full
        index, own = self._places[weight]
        return refined(full, self.cuts[weight].gather(own.within(self._read(index)[0]), 0))

    def flat_partitions(self) -> list[FlatPartition]:
        """Returns them as a sharded checkpoint stores them. After `fit` the model's weights are what counts."""
        flats = []
        for index, partition in enumerate(self.partitions):
            master, state = self._read(index)
            if isinstance(self._source, list):
                precise, master = master, torch.zeros(partition.size, dtype=torch.float32)
                for each in partition.slices:
                    own = each.parameter.detach().reshape(-1)[each.start : each.stop]
                    each.within(master).copy_(refined(own, each.within(precise)) if precise.numel() else own)
            named = {self._names[each.parameter]: each for each in partition.slices}
            shapes = {name: each.parameter.shape for name, each in named.items()}
            spans = {name: (each.offset, each.stop - each.start) for name, each in named.items()}
            flats.append(FlatPartition(partition.group, shapes, spans, master, state))
        return flats

    def load_state(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Replaces the state. Each rank reads only its own elements."""
        engine = self._source
        assert not isinstance(engine, list)
        for index, partition in enumerate(self.partitions):
            entries = {each: saved.get(self._names[each.parameter], {}) for each in partition.slices}
            example = self._most_trained(entries)
            flats = {
                key: self._flat(entries, key, partition.size)
                for key, value in example.items()
                if _is_per_element(value)
            }
            with engine.writing(index) as (master, state):
                for key in state.keys() - example.keys():
                    if engine.is_swapped(index):  # its files stay
                        state[key] = state[key].zero_() if isinstance(state[key], Tensor) else 0
                    else:
                        del state[key]
                for key, value in example.items():
                    if key not in flats:
                        state[key] = _placed(value, key, master, engine.optimizer.param_groups[partition.group])
                    else:
                        state[key] = state[key].copy_(flats.pop(key)) if key in state else flats.pop(key).to(master)

    def _most_trained(self, entries: Mapping[Slice, Mapping[str, Any]]) -> Mapping[str, Any]:
        """A partition has one step count, and the weights that have trained longest decide it."""
        steps = {each: float(entry.get("step", 0)) for each, entry in entries.items()}
        leader = max(entries, key=lambda each: (steps[each], len(entries[each])))
        if behind := [self._names[each.parameter] for each, step in steps.items() if step != steps[leader]]:
            self._job.notices.say(
                "steps",
                f"The optimizer's state has fewer steps for {listed(behind)} than for other weights. DeepSpeed keeps "
                f'one count per partition, so theirs becomes {steps[leader]:.0f}. zero_backend="torch" keeps each.',
            )
        return entries[leader]

    def _flat(self, entries: Mapping[Slice, Mapping[str, Any]], key: str, size: int) -> Tensor:
        flat = torch.zeros(size, dtype=torch.float32, device="cpu")
        for each, entry in entries.items():
            if is_sharded(value := entry.get(key)) and value.shard.layout == self.layouts[each.parameter]:
                each.within(flat).copy_(value.shard.local)
            elif value is not None:
                full = LazyTensor(value) if isinstance(value, StoredTensor) else with_full_tensors(value)
                each.within(flat).copy_(self.layouts[each.parameter].cut(full))
        return flat

    def _read(self, index: int) -> Contents:
        return self._source[index] if isinstance(self._source, list) else self._source.read(index)

    def _sharded(self, weight: nn.Parameter, key: str, flat: Tensor) -> ShardedTensor:
        if (weight, key) not in self._tensors:
            index, own = self._places[weight]
            like, name = flat.new_empty(0, device=self._job.device), f"the optimizer's state for {self._names[weight]}"
            shard = _StateShard(like, self.layouts[weight], name, self._job.ranks)
            shard.find = lambda: own.within(self._read(index)[1][key])
            shard.is_on_disk = lambda: not isinstance(self._source, list) and self._source.is_swapped(index)
            self._tensors[weight, key] = ShardedTensor(shard, like)
        return self._tensors[weight, key]


def refined(weight: Tensor, master: Tensor) -> Tensor:
    """Returns the master where it rounds to the weight. Elsewhere someone has changed the weight, and that counts."""
    weight = weight.to(master.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def _is_per_element(value: Any) -> bool:
    return isinstance(value, StoredTensor | ShardedTensor) or (isinstance(value, Tensor) and value.ndim > 0)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _placed(value: Any, key: str, master: Tensor, group: Mapping[str, Any]) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    on_device = key != "step" or group.get("fused") or group.get("capturable")
    return value.to(master.device if on_device else "cpu", copy=True)
