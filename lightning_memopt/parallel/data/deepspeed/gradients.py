"""The whole model's gradient, of which each rank holds a share."""

import math
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt._notices import listed
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.layout import Partition
from lightning_memopt.parallel.mesh import Group

_CHUNK = 1 << 20


class ShardedGradient:
    """Build it, and call each method, on every rank. `counted` are the views of `shares` that enter the norm."""

    def __init__(self, shares: list[Tensor], counted: list[Tensor], device: torch.device, loss_scale: float) -> None:
        self._shares, self._counted = shares, counted
        self._device = device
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
        for share in self._shares if self.is_finite else ():
            share.clamp_(-limit, limit)
        self._current_norm = None

    def release(self) -> None:
        self._shares = self._counted = []

    def _multiply(self, factor: float) -> None:
        for share in self._shares if factor != 1 else ():
            share.mul_(factor)

    def _norm(self) -> Tensor:
        # In chunks: over a whole partition a float32 sum loses digits, and a float64 one needs a copy.
        chunks = (chunk for share in self._counted for chunk in share.reshape(-1).split(_CHUNK))
        norms = [torch.linalg.vector_norm(chunk, dtype=torch.float32) for chunk in chunks]
        squares = torch.stack(norms or [torch.zeros(())]).double().square().sum().to(self._device)
        dist.all_reduce(squares)
        return squares.sqrt().float()


def without(weights: Container[nn.Parameter], shares: list[Tensor], partitions: Sequence[Partition]) -> list[Tensor]:
    """Views of all but the gradients of `weights`. `shares` are the partitions end to end, cut only between pieces."""
    starts = list(accumulate((share.numel() for share in shares), initial=0))
    views, first = [], 0
    for partition in partitions:
        for piece in partition.pieces:
            if piece.stop > piece.start and piece.parameter not in weights:
                index = bisect_right(starts, first + piece.offset) - 1
                views.append(
                    shares[index].view(-1).narrow(0, first + piece.offset - starts[index], piece.stop - piece.start)
                )
        first += partition.size
    return views


class GradientUse:
    """Which trainable weights got a gradient since the last step, and in what order."""

    def __init__(self, names: Mapping[nn.Parameter, str], world: Group) -> None:
        self._names = list(names.values())
        self._indices = {parameter: index for index, parameter in enumerate(names)}
        self._world = world
        self._arrivals: list[int] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in self._indices:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(self._note))
            yield

    def require_same_graph(self, loss: Tensor, stage: int) -> None:
        """From stage 2 on, gradients are reduced as they arrive: ranks that differ would mix them up, or hang."""
        reached = (self._indices[leaf] for leaf in _leaves(loss) if leaf in self._indices)
        counts = self._ranks_that_have(set(reached))
        if some := [name for name, count in zip(self._names, counts, strict=True) if 0 < count < self._world.size]:
            raise _ranks_differ(stage, f"only some ranks used {listed(some)}")

    def end_step(self, stage: int) -> list[str]:
        """The weights that no rank had a gradient for."""
        arrivals, self._arrivals = self._arrivals, []
        if stage > 1 and not self._world.agrees_on(hash(tuple(arrivals)) >> 1):
            raise _ranks_differ(stage, "their gradients arrived in different orders")
        counts = self._ranks_that_have(set(arrivals))
        return [name for name, count in zip(self._names, counts, strict=True) if not count]

    def _note(self, parameter: nn.Parameter) -> None:
        self._arrivals.append(self._indices[parameter])

    def _ranks_that_have(self, indices: set[int]) -> list[int]:
        return self._world.sums([index in indices for index in range(len(self._names))])


def _leaves(loss: Tensor) -> Iterator[nn.Parameter]:
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _ranks_differ(stage: int, how: str) -> ConfigurationError:
    return ConfigurationError(
        f"Under zero_stage={stage} every rank must use the same weights in a step, but {how}. "
        "Make the choice the same on all ranks, or set zero_stage=1."
    )
