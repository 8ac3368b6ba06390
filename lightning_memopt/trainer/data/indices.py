"""Follows the indices that a DataLoader takes from its sampler, and passes over those that were used."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

from lightning_memopt._compat.scoped import pickled_as
from lightning_memopt.trainer.data.state import DrawLog
from lightning_memopt.trainer.data.workers import WorkerStreams

_END = object()


class Indices:
    """Stands for the sampler that a DataLoader takes its tasks from. Persistent workers keep it for later epochs."""

    def __init__(self, sampler: Any, *, is_logged: bool, is_saved_by_loader: bool) -> None:
        self._sampler, self._is_logged, self._is_saved_by_loader = sampler, is_logged, is_saved_by_loader
        self.log: DrawLog | None = None  # only while the Trainer starts a pass: others may use the loader too
        self.workers: WorkerStreams | None = None
        self.dealt: list[Any] | None = None
        self.skipped = 0
        self.skipping: Iterator[Any] | None = None
        self.recent: deque[tuple[int, Any]] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self.log:
            return iter(self._sampler)
        if self.dealt is not None:
            return iter(self.dealt)
        self.log.start("sampler")
        items = iter(self._sampler)
        # A loader with workers calls this twice, draws their seed in between, and uses the second iterator.
        if self.log.is_replaying or "seed" not in self.log.starts:
            self.log.start("seed")
        if hasattr(items, "state_dict") and self._is_saved_by_loader:
            return items
        items = self._noted(items, self.log)
        self.skipping = filter(lambda _: False, islice(items, self.skipped))
        return chain(self.skipping, items)

    def _noted(self, items: Iterator[Any], log: DrawLog) -> Iterator[Any]:
        if self.workers:  # they are idle now, and only now
            self.workers.begin_epoch()
        log.start("first index")
        take = partial(next, items, _END)
        for number in count():
            item = log.draw(f"index {number}", take) if self._is_logged else take()
            log.end()
            if item is _END:
                return
            self.recent.append((number, item))
            yield item

    def of_batch(self, number: int) -> Any:
        return next((item for known, item in reversed(self.recent) if known == number), None)
