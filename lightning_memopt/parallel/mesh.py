"""Arranges the ranks in a mesh with the dimensions replicate, shard and tensor. Neighbours differ in the last."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_memopt._compat.scoped import attributes, environment
from lightning_memopt.errors import ConfigurationError, first_line
from lightning_memopt.parallel.network import VARIABLE, gloo_interface
from lightning_memopt.waiting import announcing

_TIME_TO_CONNECT = timedelta(seconds=60)


@dataclass(frozen=True)
class Group:
    """Flags and counts go over `host_group`, which is gloo's: to read an NCCL result the host waits for the GPU."""

    members: range  # global ranks
    rank: int  # among the members
    process_group: dist.ProcessGroup | None = field(default=None, compare=False)  # None for all ranks, or for one
    host_group: dist.ProcessGroup | None = field(default=None, compare=False)
    host_device: str = field(default="cpu", compare=False)  # where gloo cannot connect, `host_group` is NCCL's

    @property
    def size(self) -> int:
        return len(self.members)

    def gather(self, value: Any) -> list[Any]:
        """Returns every member's value, on every member."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def highest(self, numbers: Sequence[int]) -> list[int]:
        return self._all_reduce(numbers, dist.ReduceOp.MAX)

    def sums(self, numbers: Sequence[int]) -> list[int]:
        return self._all_reduce(numbers, dist.ReduceOp.SUM)

    def agrees_on(self, number: int) -> bool:
        return not sum(self.highest([number, -number]))

    def _all_reduce(self, numbers: Sequence[int], operation: dist.ReduceOp.RedOpType) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device=self.host_device)
        dist.all_reduce(values, operation, self.host_group)
        return values.tolist()


class Mesh(NamedTuple):
    """Has this rank's group along each dimension."""

    replicate: Group  # holds the same shards
    shard: Group  # holds one copy of what ZeRO shards
    tensor: Group  # splits each layer
    data: Group  # the first two together, whose ranks have different samples
    world: Group
    fallback: str | None = None  # why there is no group of gloo's

    @property
    def alone(self) -> Group:
        return _alone(self.world.rank)

    def flattened(self) -> "Mesh":
        """Returns the mesh that shards over all data-parallel ranks."""
        return self._replace(replicate=self.alone, shard=self.data)

    def device_mesh(self, device: torch.device) -> DeviceMesh:
        """Leaves out the other dimensions of size 1, which would each cost a process group."""
        groups = {"replicate": self.replicate, "shard": self.shard, "tensor": self.tensor}
        groups = {name: group for name, group in groups.items() if group.size > 1 or name == "shard"}
        return DeviceMesh.from_group(
            [group.process_group or dist.group.WORLD for group in groups.values()],  # type: ignore[misc]
            device.type,
            torch.arange(self.world.size, device="cpu").view([group.size for group in groups.values()]),
            mesh_dim_names=tuple(groups),
        )


def mesh_shape(size: int, per_node: int, tensor_size: int, group_size: int | str | None) -> tuple[int, int, int]:
    """Returns the sizes of the dimensions for `size` devices, `tensor_parallel` and `zero_group_size`."""
    _require_divides("tensor_parallel", tensor_size, size, "devices")
    data = size // tensor_size
    if group_size == "node":
        _require_divides("tensor_parallel", tensor_size, per_node, 'devices on a node, as zero_group_size="node" needs')
    shards = per_node // tensor_size if isinstance(group_size, str) else group_size or data
    _require_divides("zero_group_size", shards, data, "data-parallel ranks")
    return data // shards, shards, tensor_size


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _require_divides(option: str, size: int, count: int, of: str) -> None:
    if count % size:
        raise ConfigurationError(
            f"{option}={size} does not divide the number of {of}, {count}. Sizes that do: "
            f"{', '.join(map(str, divisors(count)))}."
        )


def _alone(rank: int) -> Group:
    return Group(range(rank, rank + 1), 0)


# Making a process group is costly, so later runs in the same world get the same ones.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Mesh]] = WeakKeyDictionary()


def mesh_of(rank: int, shape: tuple[int, int, int], timeout: timedelta) -> Mesh:
    """Every rank must call it. One rank needs no process group."""
    (replicas, shards, tensor_size), alone = shape, _alone(rank)
    if (size := replicas * shards * tensor_size) == 1:
        return Mesh(alone, alone, alone, alone, alone)

    assert dist.group.WORLD is not None
    made = _made.setdefault(dist.group.WORLD, {})
    if (shape, timeout) not in made:
        groups = _Groups(Group(range(size), rank), timeout)
        world = groups.of(range(size), None)
        data, tensor = world, alone
        if tensor_size > 1:
            data, tensor = groups.along(replicas * shards, tensor_size), groups.along(tensor_size, 1)
        replicate, shard = alone, data
        if replicas > 1:
            replicate, shard = groups.along(replicas, shards * tensor_size), groups.along(shards, tensor_size)
        made[shape, timeout] = Mesh(replicate, shard, tensor, data, world, groups.fallback)
    return made[shape, timeout]


class _Groups:
    """Makes groups. Every rank must make the same calls."""

    def __init__(self, world: Group, timeout: timedelta) -> None:
        self.fallback: str | None = None
        self._world, self._timeout = world, timeout
        self._interface = None if dist.get_backend() == "gloo" else gloo_interface(world.gather)

    def along(self, size: int, stride: int) -> Group:
        firsts = (rank for rank in self._world.members if rank // stride % size == 0)
        candidates = [range(first, first + size * stride, stride) for first in firsts]
        made = {members: dist.new_group(list(members), self._timeout) for members in candidates}
        [members] = [members for members in candidates if self._world.rank in members]
        return self.of(members, made[members])

    def of(self, members: range, usual: dist.ProcessGroup | None) -> Group:
        rank = members.index(self._world.rank)
        if self._interface is None:
            return Group(members, rank, usual, usual)
        if not self.fallback and (on_host := self._connect(members, self._interface)):
            return Group(members, rank, usual, on_host)
        return Group(members, rank, usual, usual, str(torch.accelerator.current_accelerator() or "cpu"))

    def _connect(self, members: range, interface: str) -> dist.ProcessGroup | None:
        """Returns None on all ranks if any has failed."""
        group, failure = None, None
        try:
            # Only the members may take part: any other rank would wait in a split of its NCCL communicator.
            purpose = None if self._world.rank else f"gloo to connect the ranks over {interface!r}"
            with environment(**{VARIABLE: interface}), announcing(purpose):
                patience = min(_TIME_TO_CONNECT, self._timeout / 2)
                group = dist.new_group(list(members), patience, "gloo", use_local_synchronization=True)
            group.set_timeout(self._timeout)
        except RuntimeError as error:
            failure = f"rank {self._world.rank} could not connect gloo over {interface!r} ({first_line(error)})"
        self.fallback = next(filter(None, self._world.gather(failure)), None)
        if self.fallback and group:
            dist.destroy_process_group(group)
        return None if self.fallback else group


@contextmanager
def one_process_group(device: torch.device, backend: str | None) -> Iterator[None]:
    """DeepSpeed and FSDP2 need a process group even on one device."""
    if dist.is_initialized():
        if dist.get_world_size() > 1:
            raise ConfigurationError(
                f"The Trainer has one device, but this process is in a group of {dist.get_world_size()}, over which "
                "ZeRO would partition the model. Give the Trainer all of them, or set zero_stage=0."
            )
        yield
        return
    backend = backend or dist.get_default_backend_for_device(device)
    with attributes(sys, excepthook=sys.excepthook):  # PyTorch makes it print the rank
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
