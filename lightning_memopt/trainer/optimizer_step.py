"""Routes Lightning's backward pass, clipping and optimizer step to the backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._scoped import attributes
from lightning_memopt.parallel.state import weights_of
from lightning_memopt.session import Session
from lightning_memopt.trainer.hooks import users_hooks

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


def adapting(trainer: Trainer, session: Session, is_accumulating: Callable[[], bool]) -> AbstractContextManager[None]:
    """The strategy's own `post_backward` would come too late: after `on_after_backward`, which may read gradients."""
    lightning.require(lightning.ZERO, trainer)
    precision = trainer.precision_plugin
    lightnings_own = precision.backward

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with session.backward(loss, accumulating=is_accumulating()):
            lightnings_own(loss, *args, **kwargs)

    return attributes(
        precision,
        backward=backward,
        clip_grad_by_norm=lambda optimizer, limit: session.backend.clip_by_norm(weights_of(optimizer), limit),
        clip_grad_by_value=lambda optimizer, limit: session.backend.clip_by_value(weights_of(optimizer), limit),
    )


class LightningUpdate:
    """Is Lightning's side of one optimizer step."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, lightnings_own: Callable[..., Any]) -> None:
        self.number, self.scaler = trainer.global_step, getattr(trainer.precision_plugin, "scaler", None)
        self._trainer, self._optimizer, self._lightnings_own = trainer, optimizer, lightnings_own

    def run(self, closure: Callable[[], Any]) -> Any:
        return self._lightnings_own(closure)

    def run_hooks(self) -> None:
        trainer = self._trainer
        lightning.run_hooks_and_clipping(trainer.precision_plugin, trainer.lightning_module, self._optimizer)

    def users_gradient_hooks(self) -> dict[str, str]:
        return users_hooks(self._trainer, _GRADIENT_HOOKS)
