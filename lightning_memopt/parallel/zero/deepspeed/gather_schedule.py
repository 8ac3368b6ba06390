"""Schedules the all-gathers of an evaluation on partitioned weights, when ranks do not move in step.

Gathering a block needs every rank, yet one may have more batches than another, or generate more tokens. So ranks
never gather on their own: they meet, say which block each wants, and all gather every block that is wanted.
A rank with nothing to do keeps serving until no other has.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from lightning_memopt._compat import deepspeed
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.zero.interface import Activity


class GatherSchedule:
    """Weights outside the blocks stay gathered from start to `finish`. A block's are gathered while it runs."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        world: Group,
        collectively: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._world, self._collectively = world, collectively
        self._order = list(model.parameters())
        self._members = [set(block.parameters()) for block in blocks]
        inner = {module for block in blocks for module in block.modules()}
        outer = (module for module in model.modules() if module not in inner)
        self._outer = {parameter for module in outer for parameter in module.parameters(recurse=False)}
        self._held: set[int] = set()
        self._hooks = []
        for index, block in enumerate(blocks):
            self._hooks += [
                block.register_forward_pre_hook(lambda *_, index=index: self._enter(index), prepend=True),
                block.register_forward_hook(lambda *_, index=index: self._leave(index)),
            ]

    def begin_step(self) -> None:
        self._gather_wanted(Activity.WORKING)

    def end_step(self) -> None:
        self._held.clear()
        self.pause()

    def pause(self) -> None:
        """Returns when no rank is in the middle of a computation."""
        while self._gather_wanted(Activity.PAUSED) > Activity.PAUSED:
            pass

    def finish(self) -> None:
        """Returns when every rank has finished."""
        self._held.clear()
        while self._gather_wanted(Activity.FINISHED) > Activity.FINISHED:
            pass
        self.abandon()
        self._keep_only(set())

    def abandon(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.compiler.disable
    def _enter(self, index: int) -> None:
        self._held.add(index)
        self._gather_wanted(Activity.WORKING)

    @torch.compiler.disable
    def _leave(self, index: int) -> None:
        if not torch.is_grad_enabled():  # else a backward may follow within the step
            self._held.discard(index)

    def _gather_wanted(self, activity: Activity) -> int:
        votes = [index in self._held for index in range(len(self._members))]
        busiest, *wanted = self._world.highest([activity, *votes])
        self._keep_only(self._outer.union(*(members for members, vote in zip(self._members, wanted) if vote)))  # noqa: B905
        return busiest

    def _keep_only(self, wanted: set[nn.Parameter]) -> None:
        deepspeed.release(
            [weight for weight in self._order if weight not in wanted and not deepspeed.is_absent(weight)]
        )
        with self._collectively():
            deepspeed.gather([weight for weight in self._order if weight in wanted and deepspeed.is_absent(weight)])
