"""Moves optimizer state and master weights between ZeRO's flat partitions and the logical state."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt._compat.deepspeed import ZeroEngine
from lightning_memopt._notices import Notices, listed
from lightning_memopt.checkpoint.formats.deepspeed_writer import FlatPartition
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.parallel.data.deepspeed import weights
from lightning_memopt.parallel.layout import Piece, full_shape
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.ranks import Ranks

Contents = tuple[Tensor, dict[str, Any]]  # master weights, and the optimizer's state for them


class Shards:
    """This rank's share of the optimizer. It outlives the engine, so that a checkpoint can be saved after `fit`."""

    def __init__(
        self, engine: ZeroEngine, names: Mapping[nn.Parameter, str], ranks: Ranks, device: torch.device
    ) -> None:
        self.partitions = engine.partitions
        self._source: ZeroEngine | list[Contents] = engine
        self._names, self._group, self._device = names, ranks.data, device
        self._is_more_precise = self.partitions[0].master.dtype != self.partitions[0].pieces[0].parameter.dtype
        pieces = [piece for partition in self.partitions for piece in partition.pieces]
        spans = ranks.gather([(piece.start, piece.stop) for piece in pieces])
        self._spans = {
            piece.parameter: [spans[rank][index] for rank in ranks.data.members] for index, piece in enumerate(pieces)
        }

    def detach_from_engine(self) -> None:
        """Moves to host memory. State on disk stays there, mapped."""
        contents = []
        for index in range(len(self.partitions)):
            master, state = self._read(index)
            state = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
            contents.append((master.cpu() if self._is_more_precise else torch.empty(0), state))
        self._source = contents
        self.partitions = [replace(partition, master=contents[i][0]) for i, partition in enumerate(self.partitions)]

    def state(self) -> dict[str, dict[str, Any]]:
        """The optimizer's state by parameter name. Every rank must read the same tensors in the same order."""
        named: dict[str, dict[str, Any]] = {}
        for index, partition in enumerate(self.partitions):
            entries = self._read(index)[1]
            for piece in partition.pieces if entries else ():
                named[self._names[piece.parameter]] = {
                    key: self._spread(piece, index, key) if _is_per_element(value) else copy.deepcopy(value)
                    for key, value in entries.items()
                }
        return named

    def masters(self) -> dict[nn.Parameter, StoredTensor]:
        """The float32 values of 16-bit weights."""
        return {
            piece.parameter: self._spread(piece, index, None)
            for index, partition in enumerate(self.partitions)
            if self._is_more_precise
            for piece in partition.pieces
        }

    def flat_partitions(self) -> list[FlatPartition]:
        """As a sharded checkpoint stores them. After `fit` the model's weights, whole again, are what counts."""
        flats = []
        for index, partition in enumerate(self.partitions):
            master, state = self._read(index)
            if isinstance(self._source, list):
                precise, master = master, torch.zeros(partition.size, dtype=torch.float32)
                for piece in partition.pieces:
                    share = piece.parameter.detach().reshape(-1)[piece.start : piece.stop]
                    piece.within(master).copy_(refined(share, piece.within(precise)) if precise.numel() else share)
            named = {self._names[piece.parameter]: piece for piece in partition.pieces}
            shapes = {name: full_shape(piece.parameter) for name, piece in named.items()}
            spans = {name: (piece.offset, piece.stop - piece.start) for name, piece in named.items()}
            flats.append(FlatPartition(partition.group, shapes, spans, master, state))
        return flats

    def _read(self, index: int) -> Contents:
        return self._source[index] if isinstance(self._source, list) else self._source.read(index)

    def _spread(self, piece: Piece, index: int, key: str | None) -> StoredTensor:
        def local() -> Tensor:
            master, state = self._read(index)
            return piece.within(master if key is None else state[key])

        return _AcrossRanks(full_shape(piece.parameter), local, self._spans[piece.parameter], self._group, self._device)


class _AcrossRanks(StoredTensor):
    """Reading it is a collective. The group's first rank gets the values, and the others a meta tensor."""

    def __init__(
        self,
        shape: torch.Size,
        local: Callable[[], Tensor],
        spans: Sequence[tuple[int, int]],
        group: Group,
        device: torch.device,
    ) -> None:
        self.shape, self.dtype = shape, local().dtype
        self._local, self._spans, self._group, self._device = local, spans, group, device

    def read_flat(self, start: int, stop: int) -> Tensor:
        local = self._local()
        if self._group.rank != 0:
            if local.numel():
                dist.send(local.to(self._device), self._group.members[0])
            return torch.empty(stop - start, dtype=self.dtype, device="meta")
        flat = torch.empty(self.numel, dtype=self.dtype, device=self._device)
        flat[slice(*self._spans[0])] = local
        for rank, (first, last) in enumerate(self._spans):
            if rank and last > first:
                dist.recv(flat[first:last], self._group.members[rank])
        return flat[start:stop]


def load_state(
    engine: ZeroEngine, names: Mapping[nn.Parameter, str], saved: Mapping[str, Mapping[str, Any]], notices: Notices
) -> None:
    """Each rank reads only its own elements."""
    for index, partition in enumerate(engine.partitions):
        entries = {piece.parameter: saved.get(names[piece.parameter], {}) for piece in partition.pieces}
        # A partition has one step count, and the weights that have trained longest decide it.
        steps = {parameter: float(entry.get("step", 0)) for parameter, entry in entries.items()}
        leader = max(entries, key=lambda parameter: (steps[parameter], len(entries[parameter])))
        if behind := [names[parameter] for parameter, step in steps.items() if step != steps[leader]]:
            notices.say(
                "steps",
                f"The checkpoint has fewer optimizer steps for {listed(behind)} than for other weights. ZeRO keeps one "
                f"count per partition, so theirs becomes {steps[leader]:.0f}.",
            )
        with engine.writing(index) as (master, state):
            for key, example in entries[leader].items():
                if not isinstance(example, StoredTensor):
                    state[key] = _placed(example, key, master, engine.optimizer.param_groups[partition.group])
                    continue
                flat = state[key].zero_() if key in state else torch.zeros_like(master)
                for piece in partition.pieces:
                    if (stored := entries[piece.parameter].get(key)) is not None:
                        piece.within(flat).copy_(stored.read_flat(piece.start, piece.stop))
                state[key] = flat


def update_masters(engine: ZeroEngine, precise: Mapping[nn.Parameter, StoredTensor] | None = None) -> None:
    """Brings separate master weights in line with the model's, keeping their extra digits, or those of `precise`."""
    for index, partition in enumerate(engine.partitions):
        if partition.master_is_weights:
            continue
        with engine.writing(index) as (master, _):
            for piece in partition.pieces:
                share = piece.within(master)
                if precise and piece.parameter in precise:
                    share.copy_(precise[piece.parameter].read_flat(piece.start, piece.stop))
                share.copy_(refined(weights.whole(piece.parameter).reshape(-1)[piece.start : piece.stop], share))


def refined(weight: Tensor, master: Tensor) -> Tensor:
    """The master where it rounds to the weight. Elsewhere someone has changed the weight, and that counts."""
    weight = weight.to(master.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _placed(value: Any, key: str, master: Tensor, group: Mapping[str, Any]) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    on_device = key != "step" or group.get("fused") or group.get("capturable")
    return value.to(master.device if on_device else "cpu", copy=True)
