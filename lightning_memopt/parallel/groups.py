"""The grid of ranks: neighbours split a model's tensors, and those with the same part of it split the data."""

from dataclasses import dataclass
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lightning_memopt.errors import ConfigurationError


@dataclass(frozen=True)
class Group:
    members: range  # global ranks
    rank: int  # among the members
    process_group: dist.ProcessGroup | None = None  # None for all ranks, and for a tensor group of one

    @property
    def size(self) -> int:
        return len(self.members)


def all_agree(number: int, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """Whether every rank of the group has this number."""
    extremes = torch.tensor([number, -number], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return not extremes.sum()


# Making a process group is costly, so later runs in the same world get the same ones.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, timedelta], tuple[Group, Group]]] = WeakKeyDictionary()


def data_and_tensor_groups(tensor_size: int, timeout: timedelta) -> tuple[Group, Group]:
    """Those of this rank. Every rank must call it."""
    rank, everyone = dist.get_rank(), range(dist.get_world_size())
    if len(everyone) % tensor_size:
        raise ConfigurationError(
            f"tensor_parallel={tensor_size} does not divide the number of devices, {len(everyone)}. "
            "Change it, or the Trainer's `devices`."
        )
    if tensor_size == 1:
        return Group(everyone, rank), Group(range(rank, rank + 1), 0)

    def own(candidates: list[range]) -> Group:
        made = {members: dist.new_group(list(members), timeout) for members in candidates}
        members = next(members for members in candidates if rank in members)
        return Group(members, members.index(rank), made[members])

    assert dist.group.WORLD is not None
    made = _made.setdefault(dist.group.WORLD, {})
    if (tensor_size, timeout) not in made:
        made[tensor_size, timeout] = (
            own([everyone[first::tensor_size] for first in range(tensor_size)]),
            own([everyone[first : first + tensor_size] for first in everyone[::tensor_size]]),
        )
    return made[tensor_size, timeout]
