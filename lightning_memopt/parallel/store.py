"""Puts a time limit on the rendezvous store, whose own client waits for good if the rank that hosts it is frozen."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist

_SECONDS_TO_ANSWER = 1.0  # at least: a job that was suspended as a whole finds the time limit passed

_Call = tuple[Callable[[], Any], Future[Any]]


class SilentStoreError(dist.DistStoreError):
    """The process that hosts the store has stopped answering."""


class Store:
    """Has the methods of `store`. They raise once that has left a call from any thread unanswered for `seconds`."""

    def __init__(self, store: dist.Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._asked: dict[Future[Any], float] = {}  # and not answered
        threading.Thread(target=_serve, args=(self._calls, self._asked), name="memopt-store", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._store, name))

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        answer: Future[Any] = Future()
        now = self._asked[answer] = time.monotonic()
        silence = now - min(self._asked.copy().values())
        self._calls.put((partial(method, *args), answer))
        try:
            return answer.result(max(self._seconds - silence, _SECONDS_TO_ANSWER))
        except TimeoutError:
            raise SilentStoreError(
                f"The rendezvous store has not answered for {self._seconds:g} s: rank 0, or its node, is frozen."
            ) from None


def _serve(calls: SimpleQueue[_Call | None], asked: dict[Future[Any], float]) -> None:
    for call, answer in iter(calls.get, None):
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)
        del asked[answer], call, answer
