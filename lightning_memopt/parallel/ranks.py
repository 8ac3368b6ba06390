"""Keeps ranks from waiting for each other in vain.

Everything here goes through the rendezvous store, which still answers when collectives no longer line up.
"""

import os
import pickle
import re
import sys
import threading
import time
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_memopt._compat.torch import (
    SEVERAL_DEVICES,
    abort_device_collectives,
    close_gloo_connections,
    default_store,
    device_collectives_issued,
)
from lightning_memopt.errors import MemOptWarning, RankError
from lightning_memopt.parallel.mesh import mesh_of

_SECONDS_TO_FAIL_TOGETHER = 3.0
_SECONDS_TO_ACKNOWLEDGE = 10.0
_SECONDS_UNTIL_WARNING = 60.0
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_ABORT = 30.0


class Ranks:
    """Build it on every rank, once the process group exists. One device has none."""

    def __init__(self, rank: int, size: int, timeout: timedelta, tensor_size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.world, self.data, self.tensor = mesh_of(rank, size, tensor_size, timeout)
        # The others may be waiting in a collective. Give up first, so that they hear the cause and not a time-out.
        self._patience = 0.8 * timeout.total_seconds()
        self._meetings = 0
        self._watchdog: threading.Thread | None = None
        if size > 1:
            SEVERAL_DEVICES.require()
            self._store = dist.PrefixStore(f"memopt/{self.gather(uuid.uuid4().hex)[0]}", default_store())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.world.host_group)
        return values

    def barrier(self, purpose: str) -> None:
        """A barrier that says what it was for when a rank stays away."""
        if self.size == 1:
            return
        self._meetings += 1
        key = f"meeting/{self._meetings}/{purpose}"
        self._store.add(key, 1)
        advice = f"{purpose} needs every rank: do not put it behind `is_global_zero` or `rank_zero_only`."

        def is_over() -> bool:
            return self._store.add(key, 0) == self.size or self._store.check(["failure"])

        if not _wait(is_over, min(self._patience, _SECONDS_UNTIL_WARNING)) and self._patience > _SECONDS_UNTIL_WARNING:
            warnings.warn(f"Rank {self.rank} is waiting for the others. {advice}", MemOptWarning, stacklevel=2)
            _wait(is_over, self._patience - _SECONDS_UNTIL_WARNING)
        if (arrived := self._store.add(key, 0)) < self.size:
            raise RankError(f"Only {arrived} of {self.size} ranks arrived. Unless one has died: {advice}")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on any rank within this context is raised on all. There must be no collective inside."""
        try:
            yield
        except Exception as error:
            self.gather(self._pack(error))
            raise
        for packed in self.gather(None):
            if packed:
                raise pickle.loads(packed)

    @contextmanager
    def watching_for_failure(self) -> Iterator[None]:
        """An NCCL collective does not notice that a peer has given up, so each rank ends its own when one has."""
        done = threading.Event()

        def watch() -> None:
            with suppress(dist.DistError):  # the store goes with the rank that hosts it
                while not self._store.check(["failure"]):
                    if done.wait(_SECONDS_BETWEEN_CHECKS):
                        return
                abort_device_collectives()

        if self.size > 1 and dist.get_backend() != "gloo":
            self._watchdog = threading.Thread(target=watch, name="memopt-watchdog", daemon=True)
            self._watchdog.start()
        try:
            yield
        finally:
            done.set()

    def report_failure(self, error: Exception) -> Exception | None:
        """Ends the other ranks too, and returns the error that started it, or None if all ranks failed by themselves.

        In that last case the process group is still usable.
        """
        if self.size == 1:
            return None
        cause = _explained(error)
        with suppress(dist.DistError):
            if not self._store.check(["failure"]):
                # NCCL's collectives are queued, so a rank can fail with some pending that no other will ever join.
                place = f"failed/{device_collectives_issued()}"
                self._store.add(place, 1)
                if _wait(lambda: self._store.add(place, 0) == self.size, _SECONDS_TO_FAIL_TOGETHER):
                    return None
                if self._watchdog:  # its abort can hang
                    traceback.print_exception(error)
            own = self._pack(cause)
            first = self._store.compare_set("failure", "", own)  # type: ignore[arg-type]
            cause = cause if first == own else pickle.loads(first)
            self._store.add("informed", 1)
        close_gloo_connections()
        with suppress(dist.DistError):
            _wait(lambda: self._store.add("informed", 0) == self.size, _SECONDS_TO_ACKNOWLEDGE)
        if self._watchdog:
            self._watchdog.join(_SECONDS_TO_ABORT)
            if self._watchdog.is_alive():  # so whatever touches the GPU next would wait for good
                print(f"Rank {self.rank} cannot abort its collectives, and exits after: {cause!r}", file=sys.stderr)
                os._exit(1)
        return cause

    def _pack(self, error: Exception) -> bytes:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RankError(f"{type(error).__name__}: {error}")
        copy.add_note(f"Raised on rank {self.rank}.")
        return pickle.dumps(copy)


def _explained(error: Exception) -> Exception:
    """A rank that is killed reports nothing, and the others see only their connections close."""
    if isinstance(error, dist.DistNetworkError) or re.search(r"gloo.*(by peer|Broken pipe)", str(error)):
        return RankError(f"Another rank has died, perhaps killed for lack of memory. This one saw: {error}")
    return error


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return True
