"""Lets one thread of each rank work in step with the others, through the store: the process groups are training's."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from lightning_memopt.device.polling import Poller
from lightning_memopt.errors import RankError
from lightning_memopt.parallel.store import Store
from lightning_memopt.waiting import wait_until

_SECONDS_BETWEEN_BEATS = 1.0


class Exchange:
    """A write may take any time, so a rank is waited for while it gives a sign of life every `patience` seconds."""

    def __init__(self, store: Store | None, rank: int, size: int, patience: float) -> None:
        self.patience = patience
        self._store, self._rank, self._size = store, rank, size
        self._round = 0

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Surrounds the calls of `together`."""
        with closing(Poller("heartbeat", self._beat)):
            yield

    def together(self, work: Callable[[], Any], then: Callable[[list[Any]], Any]) -> Any:
        """Every rank does `work`, and rank 0 `then` with all results. Its result, or any error, reaches all."""
        if not self._store:
            return then([work()])
        self._round += 1
        own = _attempt(work)
        if self._rank:
            self._store.set(self._key(self._rank), _packed(own))
            outcome = self._receive(0)
        else:
            results = [own, *map(self._receive, range(1, self._size))]
            failures = [each for each in results if isinstance(each, Exception)]
            outcome = failures[0] if failures else _attempt(lambda: then(results))
            self._store.set(self._key(0), _packed(outcome))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _key(self, rank: int) -> str:
        return f"exchange/{self._round}/{rank}"

    def _beat(self) -> float | None:
        with suppress(dist.DistError):
            if self._store:
                self._store.add(f"exchange/beats/{self._rank}", 1)
                return _SECONDS_BETWEEN_BEATS
        return None

    def _receive(self, rank: int) -> Any:
        store, key = self._store, self._key(rank)
        assert store
        beats, heard = 0, time.monotonic()
        while not wait_until(lambda: store.check([key]), _SECONDS_BETWEEN_BEATS):
            if beats != (beats := store.add(f"exchange/beats/{rank}", 0)):
                heard = time.monotonic()
            elif time.monotonic() > heard + self.patience:
                return RankError(f"Rank {rank} has been silent for {self.patience:g} s in the middle of a save.")
        value = pickle.loads(store.get(key))
        if rank:
            store.delete_key(key)
        return value


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:
        return error


def _packed(value: Any) -> bytes:
    with suppress(Exception):
        pickle.loads(packed := pickle.dumps(value))
        return packed
    return pickle.dumps(RankError(f"{type(value).__name__}: {value}"))
