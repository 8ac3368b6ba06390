"""Finds out how early a step's gradients can go without the user's code noticing."""

import inspect
import re
from collections.abc import Iterator
from types import CodeType

from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import has_step_hooks
from lightning_memopt.budget.plan import DROPPING, IN_PARTS, UPDATES, WHOLE
from lightning_memopt.trainer.callbacks import callbacks_of, users_hooks

_BEFORE_UPDATE = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_AROUND_UPDATE = ("optimizer_step", "optimizer_zero_grad", "on_before_zero_grad")
_ABOUT_GRADIENTS = re.compile(r"(^|_)grad(s|ients?)?($|_)")
_ABOUT_OTHER_THINGS = re.compile(r"requires_grad|no_grad|enable_grad|grad_enabled|grad_batches|grad_fn|checkpointing")


def exact_updates(trainer: Trainer, optimizers: list[Optimizer]) -> tuple[str, ...]:
    """Returns those of `UPDATES` that give this run the same result. When in doubt it leaves one out."""
    module = trainer.lightning_module
    is_automatic = module.automatic_optimization and len(optimizers) == 1
    readers = {name for owner in (module, *callbacks_of(trainer)) for name in _methods_naming_gradients(owner)}
    if not is_automatic or users_hooks(trainer, _AROUND_UPDATE) or readers.difference(_BEFORE_UPDATE):
        return WHOLE, IN_PARTS
    waits = trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1 or trainer.precision == "16-mixed"
    is_scheduled = callbacks_of(trainer, "GradientAccumulationScheduler")
    if waits or is_scheduled or users_hooks(trainer, _BEFORE_UPDATE) or any(map(has_step_hooks, optimizers)):
        return WHOLE, IN_PARTS, DROPPING
    return UPDATES


def _methods_naming_gradients(owner: object) -> Iterator[str]:
    for name in dir(type(owner)):
        function = inspect.unwrap(inspect.getattr_static(owner, name, None) or print)
        is_ours = not inspect.isfunction(function) or function.__module__.startswith("torch.")
        if not is_ours and lightning.is_users_hook(owner, name) and _names_gradients(function.__code__):
            yield name


def _names_gradients(code: CodeType) -> bool:
    return any(_ABOUT_GRADIENTS.search(name) and not _ABOUT_OTHER_THINGS.search(name) for name in code.co_names) or any(
        _names_gradients(inner) for inner in code.co_consts if isinstance(inner, CodeType)
    )
