"""Takes an optimizer step with the training loop's hooks, loss scaling and clipping, on DeepSpeed's gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.base import Job, Update
from lightning_memopt.parallel.data.deepspeed.gradients import ShardedGradient
from lightning_memopt.parallel.data.deepspeed.optimizer import ZeroOptimizer


class ZeroStep:
    def __init__(self, zero: ZeroOptimizer, job: Job) -> None:
        self.has_gradient = False
        self._zero, self._job = zero, job
        self._gradient: ShardedGradient | None = None
        self._norm_was_read = self._was_clipped = False

    def grad_norm(self) -> Tensor:
        self._norm_was_read = True
        return self._gradient.norm_before_clipping if self._gradient else torch.zeros(())

    def clip(self, clip: Callable[[ShardedGradient, float], None], limit: float) -> None:
        self._was_clipped = True
        if self._gradient:
            clip(self._gradient, limit)

    def __call__(self, optimizer: Optimizer, closure: Callable[[], Any], update: Update, **kwargs: Any) -> Any:
        # The original optimizer finds no gradients, so its `step` only runs its hooks and tells its schedulers.
        return optimizer.step(closure=lambda: self._step(optimizer, closure, update), **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any], update: Update) -> Any:
        loss, scaler = closure(), update.scaler
        if change := self._zero.change_in([optimizer]):
            raise ConfigurationError(f'{change}. Set zero_backend="torch".')
        if not self.has_gradient:  # `training_step` returned None throughout
            self._gradient = None
            update.run_hooks()
            return loss
        self.has_gradient = False
        with self._job.splits.seals.lifted():
            gradient = self._gradient = self._zero.reduce(scaler.get_scale() if scaler else 1.0)
        update.run_hooks()
        self._warn_about_gradient_hooks(update)
        is_dropped = scaler is not None and loss is None  # as Lightning's mixed precision does
        with self._job.splits.seals.lifted(state=True):
            self._zero.step(apply=gradient.is_finite and not is_dropped)
        gradient.release()
        if scaler and not is_dropped:
            _update_scale(scaler, gradient.norm_before_clipping)
        elif not gradient.is_finite and not scaler:
            self._job.notices.say(
                "non-finite",
                f"The gradient of step {update.number} is not finite. DeepSpeed skips this step and any other like "
                "it, where `ddp` would write it into the weights.",
            )
        return loss

    def _warn_about_gradient_hooks(self, update: Update) -> None:
        """A hook that reads or clips `p.grad` would do nothing, without an error."""
        harmless = {"on_before_optimizer_step": self._norm_was_read, "configure_gradient_clipping": self._was_clipped}
        for qualified, hook in update.users_gradient_hooks().items():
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
