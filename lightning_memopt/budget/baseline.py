"""Measures what a process holds besides the model's state, which is where every plan starts from."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import device_of, heap
from lightning_memopt.device.footprint import MIB, Footprint
from lightning_memopt.device.state_files import drop_pages, is_on_file
from lightning_memopt.parallel.sharded_parameter import own_grad
from lightning_memopt.parallel.sharded_tensor import local_of
from lightning_memopt.session import Session

_STEP = 16 * MIB


class Baseline:
    def __init__(self, session: Session) -> None:
        self._session, self._device = session, device_of(session.job.device)
        self._for_backend = 0  # what set-up has added besides state, such as DDP's buckets. A plan counts that itself

    def held(self, planned: Footprint) -> int:
        """Returns what is neither state nor the backend's. State beyond the `planned`, such as a history, counts."""
        self._session.trim()
        job = self._session.job
        for_undo = self._device.resident_bytes(job.model.buffers()) * (job.ranks.size == 1)
        return self._beyond_state(planned) - min(max(self._for_backend, 0), planned.other) + for_undo

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        everything = Footprint(0, 1 << 62, 1 << 62)
        before = self._beyond_state(everything)
        yield
        self._for_backend += self._beyond_state(everything) - before

    def gradients(self) -> int:
        """Returns the bytes of those that are in the device's memory now."""
        own = (own_grad(weight) for weight in self._session.job.model.parameters())
        return self._in_memory(map(local_of, [*self._session.backend.held().gradients, *tensors_in(list(own))]))

    def optimizer_state(self) -> int:
        states = [list(getattr(optimizer, "state", {}).values()) for optimizer in self._session.optimizers]
        return self._in_memory(map(local_of, [*self._session.backend.held().optimizer, *tensors_in(states)]))

    def _beyond_state(self, planned: Footprint) -> int:
        session, model = self._session, self._session.job.model
        with session.job.placements.local():
            counted = self._in_memory([*model.parameters(), *model.buffers(), *session.backend.held().weights])
        counted += min(self.gradients(), planned.gradients) + min(self.optimizer_state(), planned.optimizer)
        drop_pages()
        return process_bytes(session.job.device, session.options.engine) - counted

    def _in_memory(self, tensors: Iterable[Tensor]) -> int:
        plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter))
        return self._device.resident_bytes(each for each in plain if not is_on_file(each))


def process_bytes(device: torch.device, engine: str) -> int:
    """What the process holds, once it has imported the runtime and returned what it has freed."""
    if engine == "ort":
        with suppress(ImportError):  # the engine will name the extra
            importlib.import_module("onnxruntime")
    heap.trim()
    return device_of(device).in_use()


def rounded(count: int) -> int:
    """Resident memory differs a little from run to run, which should seldom change the plan."""
    return _STEP * -(-count // _STEP)
