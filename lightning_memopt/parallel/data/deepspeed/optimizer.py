"""The user's optimizer under ZeRO."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat.deepspeed import ZeroEngine
from lightning_memopt._notices import Notices, listed
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.deepspeed.gradients import GradientUse, ShardedGradient, without
from lightning_memopt.parallel.data.deepspeed.shards import update_masters
from lightning_memopt.parallel.elementwise import trainable, with_groups
from lightning_memopt.parallel.layout import weight_names
from lightning_memopt.parallel.mesh import Group


class ZeroOptimizer:
    """DeepSpeed steps a twin of the user's optimizer. The original keeps its groups, so schedulers and loggers work."""

    def __init__(
        self,
        original: Optimizer,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        config: dict[str, Any],
        world: Group,
        device: torch.device,
        notices: Notices,
    ) -> None:
        self.original = original
        self.names = weight_names(model)
        self.has_stepped = False
        self.weights_changed = False  # by something other than a step
        self._device, self._notices = device, notices
        self._members = self._current_members(original)
        self._group_indices = [index for index, members in enumerate(self._members) if members]
        groups = [
            {**original.param_groups[index], "params": trainable(original.param_groups[index])}
            for index in self._group_indices
        ]
        self._trained = [weight for group in groups for weight in group["params"]]
        self.engine = ZeroEngine(model, with_groups(original, groups), blocks, config)
        self.engine.optimizer.register_step_pre_hook(self._follow_original)
        self._twin_groups = list(self.engine.optimizer.param_groups)
        self.use = GradientUse({weight: self.names[weight] for weight in self._trained}, world)

    def require_unchanged(self, optimizer: Optimizer) -> None:
        members = self._current_members(optimizer)
        if optimizer is not self.original or members != self._members:
            moved = set().union(*members) ^ set().union(*self._members)
            names = [name for weight, name in self.names.items() if id(weight) in moved]
            raise ConfigurationError(
                "ZeRO lays out the optimizer's weights once, but they changed during `fit` "
                f"({listed(names) or 'new ones'}): freezing, unfreezing, `add_param_group` and a new optimizer are "
                "not possible. Start another `fit` for each phase, or set zero_stage=0."
            )

    def reduce(self, loss_scale: float, copies: Container[nn.Parameter]) -> ShardedGradient:
        """`copies` are the weights whose gradient another rank of the tensor-parallel group counts in the norm."""
        if self.engine.stage == 1:  # ranks may have used different weights
            for weight in self._trained:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        if unused := self.use.end_step(self.engine.stage):
            self._notices.say(
                "unused",
                f"{listed(unused)} got no gradient in a step. ZeRO takes it as zero, so weight decay and momentum "
                "still move these weights, which they would not under `ddp`. Freeze them, or set zero_stage=0.",
            )
        shares = self.engine.reduce_gradients()
        counted = without(copies, shares, self.engine.partitions) if copies else shares
        gradient = ShardedGradient(shares, counted, self._device, loss_scale)
        for weight in self._trained:
            weight.grad = None  # a piece of a gradient would only mislead a hook
        return gradient

    def step(self, *, apply: bool) -> None:
        self.engine.step(apply=apply)
        self.has_stepped = True

    def adopt_changed_weights(self) -> None:
        """Call before the forward. A step overwrites weights from separate masters, and with them any edit by hand."""
        is_cheap = self.engine.stage < 3 and self.engine.partitions[0].master.device == self._device
        if self.weights_changed or is_cheap:
            update_masters(self.engine)
            self.weights_changed = False

    def _follow_original(self, *_: Any) -> None:
        for group, index in zip(self._twin_groups, self._group_indices, strict=True):
            group.update({key: value for key, value in self.original.param_groups[index].items() if key != "params"})

    @staticmethod
    def _current_members(optimizer: Optimizer) -> list[list[int]]:
        return [list(map(id, trainable(group))) for group in optimizer.param_groups]
