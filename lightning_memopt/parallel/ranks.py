"""Keeps ranks from waiting for each other in vain.

Everything here goes through the rendezvous store, which still answers when collectives no longer line up.
"""

import os
import pickle
import re
import sys
import threading
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import (
    SEVERAL_DEVICES,
    abort_device_collectives,
    close_gloo_connections,
    default_store,
    device_collectives_issued,
)
from lightning_memopt.errors import CheckpointError, RankError
from lightning_memopt.parallel.barrier import Barrier, wait_until
from lightning_memopt.parallel.mesh import Group, mesh_of

_SECONDS_TO_FAIL_TOGETHER = 3.0
_SECONDS_TO_ACKNOWLEDGE = 10.0
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_ABORT = 30.0
_ADVICE = "Do not put it behind `is_global_zero` or `rank_zero_only`."


class Ranks:
    """Build it on every rank, once the process group exists. One device has none."""

    def __init__(self, rank: int, size: int, timeout: timedelta, tensor_size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.world, self.data, self.tensor, self.fallback = mesh_of(rank, size, tensor_size, timeout)
        self._watchdog: threading.Thread | None = None
        self._has_lost_store = False
        if size > 1:
            SEVERAL_DEVICES.require()
            self._store = dist.PrefixStore(f"memopt/{self.gather(uuid.uuid4().hex)[0]}", default_store())
            groups = {
                f"{role} {each.members} {kind}": group or dist.group.WORLD
                for role, each in (("world", self.world), ("data", self.data), ("tensor", self.tensor))
                if each.size > 1
                for kind, group in (("device", each.process_group), ("host", each.host_group))
            }
            self._barriers = {
                each.members: Barrier(
                    dist.PrefixStore(str(each.members), self._store), each.size, groups, timeout, self._has_failed
                )
                for each in (self.world, self.tensor)
                if each.size > 1
            }

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, on every rank."""
        return self.world.gather(value)

    def barrier(self, purpose: str, advice: str = _ADVICE, *, among: Group | None = None) -> None:
        """Waits for every rank, or for the tensor-parallel group. Raises once one has gone on to something else."""
        if (group := among or self.world).size > 1:
            self._barriers[group.members].wait(purpose, advice)

    def _has_failed(self) -> bool:
        return self._store.check(["failure"])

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
    def writing(self, destination: Any) -> Iterator[None]:
        """A failure to write on any rank is raised on all."""
        with self.failing_together():
            try:
                yield
            except (OSError, CheckpointError) as error:
                raise CheckpointError(f"{destination} could not be written by rank {self.rank}: {error}") from error

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Runs a thread that answers for this rank while it is blocked in a collective.

        It tells ranks that wait at a barrier that this one will not come. And since an NCCL collective does not notice
        that a peer has given up, it ends this rank's own when one has.
        """
        if self.size == 1:
            yield
            return
        done, needs_abort = threading.Event(), dist.get_backend() != "gloo"

        def watch() -> None:
            try:
                while not self._has_failed():
                    for barrier in self._barriers.values():
                        barrier.answer()
                    if done.wait(_SECONDS_BETWEEN_CHECKS):
                        return
            except dist.DistError:  # the store has gone with the rank that hosts it, which may just have finished first
                if done.wait(_SECONDS_TO_FAIL_TOGETHER):
                    return
                self._has_lost_store = True
            if needs_abort:
                abort_device_collectives()

        thread = threading.Thread(target=watch, name="memopt-watchdog", daemon=True)
        self._watchdog = thread if needs_abort else None
        thread.start()
        try:
            with ExitStack() as stack:
                for barrier in self._barriers.values():
                    stack.enter_context(attributes(barrier, is_watched=True))
                yield
        finally:
            done.set()
            thread.join(_SECONDS_BETWEEN_CHECKS)

    def report_failure(self, error: Exception) -> Exception | None:
        """Ends the other ranks too, and returns the error that started it, or None if all ranks failed by themselves.

        In that last case the process group is still usable.
        """
        if self.size == 1:
            return None
        cause = _explained(error, self._has_lost_store)
        with suppress(dist.DistError):
            if not self._has_failed():
                # NCCL's collectives are queued, so a rank can fail with some pending that no other will ever join.
                place = f"failed/{device_collectives_issued()}"
                self._store.add(place, 1)
                if wait_until(lambda: self._store.add(place, 0) == self.size, _SECONDS_TO_FAIL_TOGETHER):
                    return None
                if self._watchdog:  # its abort can hang
                    traceback.print_exception(error)
            own = self._pack(cause)
            first = self._store.compare_set("failure", "", own)  # type: ignore[arg-type]
            cause = cause if first == own else pickle.loads(first)
            self._store.add("informed", 1)
        close_gloo_connections()
        with suppress(dist.DistError):
            wait_until(lambda: self._store.add("informed", 0) == self.size, _SECONDS_TO_ACKNOWLEDGE)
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


def _explained(error: Exception, has_lost_store: bool) -> Exception:
    """A rank that is killed reports nothing, and the others see only their connections close."""
    is_cut_off = isinstance(error, dist.DistNetworkError) or re.search(r"gloo.*(by peer|Broken pipe)", str(error))
    if is_cut_off or has_lost_store:
        return RankError(f"Another rank has died, perhaps killed for lack of memory. This one saw: {error}")
    return error
