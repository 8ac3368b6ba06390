"""The gradients that have been accumulated and not yet used, which a checkpoint must hold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.lightning import Trainer, TrainingLoop
from lightning_memopt.device.paging import PagingOut
from lightning_memopt.optim.parameters import weight_names, weights_of
from lightning_memopt.session import Session


class Window:
    """Follows the backward passes and the optimizers' steps."""

    def __init__(self, trainer: Trainer, loop: TrainingLoop, session: Session) -> None:
        self._trainer, self._loop, self._session = trainer, loop, session
        self._waiting: dict[Any, int] = {}  # for each optimizer, the first batch since its step
        self._latest = -1  # the batch of the latest backward pass

    @property
    def has_gradients(self) -> bool:
        return bool(self._waiting if self._session.job.training.is_manual else self.batches)

    @property
    def batches(self) -> int:
        """Counts those that Lightning has accumulated, which could be run again."""
        loop = self._loop
        if self._session.job.training.is_manual or not self._waiting:
            return 0
        return min(loop.batches % loop.accumulation, loop.total_batches - min(self._waiting.values()))

    @property
    def is_torn(self) -> bool:
        """Tells whether they include some of a batch that is not done."""
        return self._latest == self._loop.total_batches and not self._session.job.training.is_manual

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Manual optimization may step an optimizer past Lightning."""
        with ExitStack() as stack:
            for optimizer in self._trainer.optimizers if self._session.job.training.is_manual else ():
                if isinstance(optimizer, torch.optim.Optimizer):
                    stack.enter_context(optimizer.register_step_post_hook(lambda own, *_: self.note_step(own)))
            yield

    def note_backward(self) -> None:
        self._latest = self._loop.total_batches
        self._waiting = dict.fromkeys(self._trainer.optimizers, self._latest) | self._waiting

    def note_step(self, optimizer: Any) -> None:
        self._waiting.pop(optimizer, None)

    def gradients(self, keep: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Returns the mean over the ranks by name, as `keep` stores it. Every rank must call it."""
        names = weight_names(self._session.job.model)
        waiting = [weight for each in self._trainer.optimizers if each in self._waiting for weight in weights_of(each)]
        found = self._session.backend.accumulated_gradients([each for each in dict.fromkeys(waiting) if each in names])
        return {names[weight]: keep(gradient) for weight, gradient in found}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        job = self._session.job
        weights = {name: each for name, each in job.model.named_parameters() if name in saved and each.requires_grad}
        with PagingOut(saved) if self._session.budget else nullcontext():
            self._session.backend.load_gradients({weight: saved[name] for name, weight in weights.items()})
        first = self._loop.total_batches - self._loop.batches % self._loop.accumulation
        self._waiting = dict.fromkeys(self._trainer.optimizers, first)
