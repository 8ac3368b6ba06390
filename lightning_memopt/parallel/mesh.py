"""Arranges the ranks in a mesh: neighbours split a model's tensors, and those with the same shard split the data."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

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
    process_group: dist.ProcessGroup | None = None  # None for all ranks, and for a tensor group of one
    host_group: dist.ProcessGroup | None = None
    host_device: str = "cpu"  # where gloo cannot connect, `host_group` is NCCL's after all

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
    world: Group
    data: Group
    tensor: Group
    fallback: str | None = None  # why there is no group of gloo's


# Making a process group is costly, so later runs in the same world get the same ones.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, timedelta], Mesh]] = WeakKeyDictionary()


def mesh_of(rank: int, size: int, tensor_size: int, timeout: timedelta) -> Mesh:
    """Returns the groups of this rank. Every rank must call it. One rank needs no process group."""
    if size % tensor_size:
        raise ConfigurationError(
            f"tensor_parallel={tensor_size} does not divide the number of devices, {size}. "
            "Change it, or the Trainer's `devices`."
        )
    everyone, alone = range(size), Group(range(rank, rank + 1), 0)
    if size == 1:
        return Mesh(alone, alone, alone)

    assert dist.group.WORLD is not None
    made = _made.setdefault(dist.group.WORLD, {})
    if (tensor_size, timeout) not in made:
        groups = _Groups(Group(everyone, rank), timeout)
        world = groups.of(everyone, None)
        data, tensor = world, alone
        if tensor_size > 1:
            data = groups.own([everyone[first::tensor_size] for first in range(tensor_size)])
            tensor = groups.own([everyone[first : first + tensor_size] for first in everyone[::tensor_size]])
        made[tensor_size, timeout] = Mesh(world, data, tensor, groups.fallback)
    return made[tensor_size, timeout]


class _Groups:
    """Makes groups. Every rank must make the same calls."""

    def __init__(self, world: Group, timeout: timedelta) -> None:
        self.fallback: str | None = None
        self._world, self._timeout = world, timeout
        self._interface = None if dist.get_backend() == "gloo" else gloo_interface(world.gather)

    def own(self, candidates: list[range]) -> Group:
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
