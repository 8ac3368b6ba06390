"""Takes an optimizer step under DeepSpeed, whose gradient is not in `.grad`. Importing this imports DeepSpeed.

The PyTorch backend needs none of it: there Lightning's own step runs the hooks, the loss scaler and the clipping.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer, users_hooks
from lightning_memopt._compat.scoped import methods
from lightning_memopt.parallel.zero.deepspeed.optimizer import ZeroOptimizer
from lightning_memopt.parallel.zero.deepspeed.reduction import ShardedGradient
from lightning_memopt.parallel.zero.interface import Job

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


class DeepSpeedStep:
    def __init__(self, trainer: Trainer, zero: ZeroOptimizer, job: Job) -> None:
        lightning.require(lightning.DEEPSPEED_STEP, trainer)
        self._trainer, self._zero, self._job = trainer, zero, job
        self._gradient: ShardedGradient | None = None
        self._norm_was_read = self._was_clipped = False

    def installed(self) -> AbstractContextManager[None]:
        return methods(
            self._trainer.precision_plugin,
            optimizer_step=self._optimizer_step,
            clip_grad_by_norm=partial(self._clip, ShardedGradient.clip_by_norm),
            clip_grad_by_value=partial(self._clip, ShardedGradient.clip_by_value),
        )

    def grad_norm(self) -> Tensor:
        self._norm_was_read = True
        return self._gradient.norm_before_clipping if self._gradient else torch.zeros(())

    def _clip(self, clip: Callable[[ShardedGradient, float], None], optimizer: Optimizer, limit: float) -> None:
        self._was_clipped = True
        if self._gradient:
            clip(self._gradient, limit)

    def _optimizer_step(
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        # The original optimizer finds no gradients, so its `step` only runs its hooks and tells its schedulers.
        return optimizer.step(closure=partial(self._step, optimizer, model, closure), **kwargs)

    def _step(self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any]) -> Any:
        precision, zero = self._trainer.precision_plugin, self._zero
        loss, scaler = closure(), getattr(precision, "scaler", None)
        zero.require_unchanged([optimizer])
        # There is none if `training_step` returned None throughout.
        gradient = self._gradient = zero.reduce(scaler.get_scale() if scaler else 1) if zero.has_gradient else None
        lightning.run_hooks_and_clipping(precision, model, optimizer)
        if not gradient:
            return loss
        self._warn_about_gradient_hooks()
        is_dropped = scaler is not None and loss is None  # as Lightning's mixed precision does
        zero.step(apply=gradient.is_finite and not is_dropped)
        gradient.release()
        if scaler and not is_dropped:
            _update_scale(scaler, gradient.norm_before_clipping)
        elif not gradient.is_finite and not scaler:
            self._job.notices.say(
                "non-finite",
                f"The gradient of step {self._trainer.global_step} is not finite. DeepSpeed skips this step and any "
                "other like it, where `ddp` would write it into the weights.",
            )
        return loss

    def _warn_about_gradient_hooks(self) -> None:
        """A hook that reads or clips `p.grad` would do nothing, without an error."""
        harmless = {"on_before_optimizer_step": self._norm_was_read, "configure_gradient_clipping": self._was_clipped}
        for qualified, hook in users_hooks(self._trainer, _GRADIENT_HOOKS).items():
            if not harmless.get(hook):
                self._job.notices.say(
                    "gradient hooks",
                    f"Under DeepSpeed the `.grad` of a parameter is absent or not yet reduced in {qualified}. Set "
                    'zero_backend="torch"; or read the norm with `trainer.strategy.grad_norm()` in '
                    "`on_before_optimizer_step`, and clip with `gradient_clip_val` or `self.clip_gradients`.",
                )


def _update_scale(scaler: torch.amp.GradScaler, norm: Tensor) -> None:
    """The scaler looks for an overflow in an optimizer's gradients. The norm shows any rank's."""
    witness = torch.zeros_like(norm, requires_grad=True)
    witness.grad = norm.clone()
    scaler.unscale_(torch.optim.SGD([witness]))
    scaler.update()
