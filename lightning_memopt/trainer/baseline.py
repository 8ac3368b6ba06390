"""Measures what a process holds besides the model's state, which is where every plan starts from."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.device.state_files import drop_pages, is_on_file
from lightning_memopt.parallel.sharded_tensor import local_of
from lightning_memopt.session import Session
from lightning_memopt.trainer import planning


class Baseline:
    """Its methods return a Predictor's `baseline` and `held`, or a part of them."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session, self._device = trainer, session, device_of(session.job.device)
        self._first: int | None = None
        self.for_backend = 0  # what set-up has added besides state, such as DDP's buckets. A plan counts that itself

    def before_set_up(self, planned: Footprint, allowance: int) -> tuple[int, int]:
        return self.beyond_state(planned) + self._for_undo() + allowance * self._device.is_host, 0

    def now(self, planned: Footprint) -> tuple[int, int]:
        self._session.trim()
        held = self.beyond_state(planned) - self.for_backend + self._for_undo()
        if self._first is None:
            self._first = planning.as_baseline(held) if self._device.is_host else held
        return self._first, held

    def beyond_state(self, planned: Footprint) -> int:
        """Gradients and optimizer state beyond what is `planned` for, such as a history, stay in the figure."""
        session, model, device = self._session, self._session.job.model, self._session.job.device
        shards, gradients, moments = session.backend.held()
        with session.job.placements.full_views.local(state=True):
            gradients = [*gradients, *(weight.grad for weight in model.parameters() if weight.grad is not None)]
            states = [list(getattr(optimizer, "state", {}).values()) for optimizer in self._trainer.optimizers]
            counted = self._in_memory([*model.parameters(), *model.buffers(), *shards])
            counted += min(self._in_memory(map(local_of, gradients)), planned.gradients)
            counted += min(self._in_memory(map(local_of, [*moments, *tensors_in(states)])), planned.optimizer)
        drop_pages()
        return planning.process_bytes(device, session.options.engine) - counted

    def _in_memory(self, tensors: Iterable[Tensor]) -> int:
        plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter))
        return self._device.resident_bytes(each for each in plain if not is_on_file(each))

    def _for_undo(self) -> int:
        """Returns the size of the copies from which a step can be taken back."""
        job = self._session.job
        return self._device.resident_bytes(job.model.buffers()) * (job.ranks.size == 1)
