"""Follows the random streams of a loader's workers, which run ahead of the batch that is being trained on."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_memopt.trainer.data.state import LoaderState

_GLOBAL_BYTES, _BYTES_PER_GENERATOR = 1 << 15, 1 << 13


class WorkerStreams:
    """Each worker writes its streams to shared memory after each batch, so the batches stay as they are.

    `initialize` and `collate` stand in for the loader's two functions, and run in the workers.
    """

    def __init__(self, loader: DataLoader[Any], generators: int, restored: Sequence[str] | None, turn: int) -> None:
        count, self._depth = loader.num_workers, (loader.prefetch_factor or 2) + 2
        self._initialize, self._collate = loader.worker_init_fn, loader.collate_fn
        self.latest = tuple(restored or [""] * count)  # as each worker's latest batch in use has left them
        self.turn = turn  # the worker whose batch is next
        self._used = [0] * count
        size = _GLOBAL_BYTES + generators * _BYTES_PER_GENERATOR
        with torch.inference_mode(False), torch.device("cpu"):
            self._slots = torch.zeros(count, self._depth, size, dtype=torch.uint8).share_memory_()
            self._made = torch.zeros(count, dtype=torch.int64).share_memory_()

    def initialize(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        info = get_worker_info()
        assert info
        self._worker = worker
        self._state = LoaderState(info.dataset, self._collate, first_seen={}, with_lists=False)
        self._state.restore(json.loads(self.latest[worker] or "{}"))

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if hasattr(self, "_state"):  # else the loader has no processes after all
            made = self._made.numpy()
            slot = self._slots.numpy()[self._worker, made[self._worker] % self._depth].data
            text = json.dumps(self._state.streams() | self._state.attributes()).encode()
            text = text + b"\0" if len(text) < len(slot) else b"\0"
            slot[: len(text)] = text
            made[self._worker] += 1
        return batch

    def begin_epoch(self) -> None:
        """Persistent workers go on from the last batch that they made, whether or not it was used."""
        for worker, made in enumerate(self._made.tolist()):
            if made:
                self._used[worker], self.turn = made, 0
                self._read(worker)

    def note_batch(self) -> None:
        """Workers take turns, and one whose stream has ended drops out."""
        made, count = self._made.tolist(), len(self._used)
        for worker in ((self.turn + offset) % count for offset in range(count)):
            if made[worker] > self._used[worker]:
                self._used[worker] += 1
                self.turn = (worker + 1) % count
                return self._read(worker)

    def _read(self, worker: int) -> None:
        slot = self._slots.numpy()[worker, (self._used[worker] - 1) % self._depth].tobytes()
        is_overwritten = self._made[worker].item() - self._used[worker] >= self._depth - 1
        text = "" if is_overwritten else slot.partition(b"\0")[0].decode()
        self.latest = (*self.latest[:worker], text, *self.latest[worker + 1 :])
