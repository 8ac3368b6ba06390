"""Holds the model's gradient, of which DeepSpeed gives each rank a shard."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate

from torch import Tensor, nn

from lightning_memopt._compat.deepspeed import Partition
from lightning_memopt.autograd.graph import weights_reached_by
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.zero.clipping import norm_over_ranks
from lightning_memopt.parallel.zero.interface import Job


class ShardedGradient:
    """Build it, and call each method, on every rank. `counted` are the views of `shards` that enter the norm."""

    def __init__(self, shards: list[Tensor], counted: list[Tensor], job: Job, loss_scale: float) -> None:
        self._shards, self._counted = shards, counted
        self._job = job
        self._multiply(1 / loss_scale)
        self.norm_before_clipping = self._norm()
        self.is_finite = math.isfinite(self.norm_before_clipping)
        self._current_norm: Tensor | None = self.norm_before_clipping

    def clip_by_norm(self, limit: float) -> None:
        if self.is_finite:
            norm = self._norm() if self._current_norm is None else self._current_norm
            self._multiply(min(1.0, limit / (float(norm) + 1e-6)))  # the formula of `clip_grad_norm_`
            self._current_norm = None

    def clip_by_value(self, limit: float) -> None:
        for shard in self._shards if self.is_finite else ():
            shard.clamp_(-limit, limit)
        self._current_norm = None

    def release(self) -> None:
        self._shards = self._counted = []

    def _multiply(self, factor: float) -> None:
        for shard in self._shards if factor != 1 else ():
            shard.mul_(factor)

    def _norm(self) -> Tensor:
        return norm_over_ranks(self._counted, self._job.ranks.world, self._job.device, are_copies=False)


def by_weight(shards: list[Tensor], partitions: Sequence[Partition]) -> dict[nn.Parameter, Tensor]:
    """Returns this rank's share of each weight's gradient. `shards` are the partitions, cut only between those."""
    starts = list(accumulate((shard.numel() for shard in shards), initial=0))
    views, first = {}, 0
    for partition in partitions:
        for each in partition.slices:
            if each.stop > each.start:
                index = bisect_right(starts, start := first + each.offset) - 1
                views[each.parameter] = shards[index].view(-1).narrow(0, start - starts[index], each.stop - each.start)
        first += partition.size
    return views


class GradientUse:
    """Tracks which trainable weights got a gradient since the last step, and in what order."""

    def __init__(self, names: Mapping[nn.Parameter, str], world: Group) -> None:
        self.is_expected = False  # the training loop is running its backward pass
        self._names = list(names.values())
        self._indices = {parameter: index for index, parameter in enumerate(names)}
        self._world = world
        self._arrivals: list[int] = []

    @contextmanager
    def watching(self, stage: int) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in self._indices:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._note, stage)))
            yield

    def require_same_graph(self, loss: Tensor, stage: int) -> None:
        """From stage 2 on, gradients are reduced as they arrive: ranks that differ would mix them up, or hang."""
        reached = (self._indices[leaf] for leaf in weights_reached_by(loss) if leaf in self._indices)
        counts = self._ranks_that_have(set(reached))
        if some := [name for name, count in zip(self._names, counts, strict=True) if 0 < count < self._world.size]:
            raise _ranks_differ(stage, f"only some ranks used {listed(some)}")

    def note_earlier(self, weights: Iterable[nn.Parameter]) -> None:
        """They got a gradient before the run was resumed."""
        self._arrivals += [self._indices[weight] for weight in weights]

    def end_step(self, stage: int) -> list[str]:
        """Returns the weights that no rank had a gradient for."""
        arrivals, self._arrivals = self._arrivals, []
        if stage > 1 and not self._world.agrees_on(hash(tuple(arrivals)) >> 1):
            raise _ranks_differ(stage, "their gradients arrived in different orders")
        counts = self._ranks_that_have(set(arrivals))
        return [name for name, count in zip(self._names, counts, strict=True) if not count]

    def _note(self, stage: int, parameter: nn.Parameter) -> None:
        if stage > 1 and not self.is_expected:
            raise ConfigurationError(
                f"Under DeepSpeed's zero_stage={stage} a `backward()` of your own would count towards the update, even "
                'after `zero_grad()`. Use `torch.autograd.grad`, or set zero_backend="torch".'
            )
        self._arrivals.append(self._indices[parameter])

    def _ranks_that_have(self, indices: set[int]) -> list[int]:
        return self._world.sums([index in indices for index in range(len(self._names))])


def _ranks_differ(stage: int, how: str) -> ConfigurationError:
    return ConfigurationError(
        f"Under zero_stage={stage} every rank must use the same weights in a step, but {how}. "
        'Make the choice the same on all ranks, or set zero_backend="torch".'
    )
