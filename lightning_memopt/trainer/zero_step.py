"""Lightning's optimizer step under ZeRO: the same hooks, loss scaling and clipping, on a sharded gradient."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import LightningModule, Precision, is_users_hook, run_hooks_and_clipping
from lightning_memopt._notices import Notices
from lightning_memopt._scoped import attributes
from lightning_memopt.parallel.data.deepspeed.gradients import ShardedGradient
from lightning_memopt.parallel.data.deepspeed.optimizer import ZeroOptimizer

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


class ZeroStep:
    def __init__(
        self,
        zero: ZeroOptimizer,
        model: LightningModule,
        precision: Precision,
        copies: Container[nn.Parameter],
        notices: Notices,
    ) -> None:
        self._copies = copies
        self._zero, self._model, self._precision, self._notices = zero, model, precision, notices
        self._scaler = getattr(precision, "scaler", None)
        self._has_gradient = False
        self._gradient: ShardedGradient | None = None
        self._norm_was_read = False
        self._was_clipped = False

    def grad_norm(self) -> Tensor:
        self._norm_was_read = True
        return self._gradient.norm_before_clipping if self._gradient else torch.zeros(())

    def before_backward(self, loss: Tensor) -> None:
        self._has_gradient = True
        if self._zero.engine.stage > 1 and self._model.trainer.world_size > 1:
            self._zero.use.require_same_graph(loss, self._zero.engine.stage)

    def __call__(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        # The original optimizer finds no gradients, so its `step` only runs its hooks and tells its schedulers.
        return optimizer.step(closure=lambda: self._step(optimizer, closure), **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._zero.require_unchanged(optimizer)
        if not self._has_gradient:  # `training_step` returned None throughout
            self._gradient = None
            run_hooks_and_clipping(self._precision, self._model, optimizer)
            return loss
        self._has_gradient = False
        scaler = self._scaler
        gradient = self._gradient = self._zero.reduce(scaler.get_scale() if scaler else 1.0, self._copies)
        with attributes(
            self._precision,
            clip_grad_by_norm=lambda _, limit: self._clip(gradient.clip_by_norm, limit),
            clip_grad_by_value=lambda _, limit: self._clip(gradient.clip_by_value, limit),
        ):
            run_hooks_and_clipping(self._precision, self._model, optimizer)
        self._warn_about_gradient_hooks()
        is_dropped = scaler is not None and loss is None  # as Lightning's mixed precision does
        self._zero.step(apply=gradient.is_finite and not is_dropped)
        gradient.release()
        if scaler and not is_dropped:
            _update_scale(scaler, gradient.norm_before_clipping)
        elif not gradient.is_finite and not scaler:
            self._notices.say(
                "non-finite",
                f"The gradient of step {self._model.trainer.global_step} is not finite. ZeRO skips this step and any "
                "other like it, where `ddp` would write it into the weights.",
            )
        return loss

    def _clip(self, clip: Callable[[float], None], limit: float) -> None:
        self._was_clipped = True
        clip(limit)

    def _warn_about_gradient_hooks(self) -> None:
        """A hook that reads or clips `p.grad` would do nothing, without an error."""
        harmless = {"on_before_optimizer_step": self._norm_was_read, "configure_gradient_clipping": self._was_clipped}
        for owner in (self._model, *self._model.trainer.callbacks):  # type: ignore[attr-defined]
            for hook in _GRADIENT_HOOKS:
                if is_users_hook(owner, hook) and not harmless.get(hook):
                    self._notices.say(
                        "gradient hooks",
                        f"Under ZeRO the `.grad` of a parameter is absent or not yet reduced in {type(owner).__name__}."
                        f"{hook}. Read the norm with `trainer.strategy.grad_norm()` in `on_before_optimizer_step`, and "
                        "clip with `gradient_clip_val` or `self.clip_gradients`.",
                    )


def _update_scale(scaler: torch.amp.GradScaler, norm: Tensor) -> None:
    """The scaler looks for an overflow in an optimizer's gradients. The norm shows any rank's."""
    witness = torch.zeros_like(norm, requires_grad=True)
    witness.grad = norm.clone()
    scaler.unscale_(torch.optim.SGD([witness]))
    scaler.update()
