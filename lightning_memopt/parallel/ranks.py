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
import warnings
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
from lightning_memopt.errors import CheckpointError, MemOptWarning, RankError, routing_notices
from lightning_memopt.parallel.barrier import Barrier
from lightning_memopt.parallel.exchange import Exchange
from lightning_memopt.parallel.mesh import Group, mesh_of
from lightning_memopt.parallel.store import SilentStoreError, Store
from lightning_memopt.waiting import Terminated, announcing, wait_until, waiting

_SECONDS_TO_FAIL_TOGETHER = 3.0
_SECONDS_TO_ACKNOWLEDGE = 10.0
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_ABORT = 30.0
_ADVICE = "Do not put it behind `is_global_zero` or `rank_zero_only`."


class Ranks:
    """Build it on every rank, once the process group exists. One device has none."""

    def __init__(self, rank: int, shape: tuple[int, int, int], timeout: timedelta) -> None:
        self.mesh = mesh = mesh_of(rank, shape, timeout)
        self.world, self.data, self.tensor, self.fallback = mesh.world, mesh.data, mesh.tensor, mesh.fallback
        self.rank, self.size, self._timeout = rank, (size := mesh.world.size), timeout
        self._watchdog: threading.Thread | None = None
        self._loss_of_store: dist.DistError | None = None
        self._held_notices: dict[str, str] = {}
        if size > 1:
            SEVERAL_DEVICES.require()
            prefix = f"memopt/{self.gather(uuid.uuid4().hex)[0]}"
            self._store = Store(dist.PrefixStore(prefix, default_store()), timeout.total_seconds())
            groups = {
                f"{role} {each.members} {kind}": group or dist.group.WORLD
                for role, each in mesh._asdict().items()
                if isinstance(each, Group) and each.size > 1
                for kind, group in (("device", each.process_group), ("host", each.host_group))
            }
            self._barriers = {
                each.members: Barrier(self._store, each.members, groups, timeout, self._has_failed)
                for each in (self.world, self.tensor)
                if each.size > 1
            }

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, on every rank."""
        return self.world.gather(value)

    def gather_replicas(self, value: Any) -> list[Any]:
        """Returns one value for each data-parallel rank: that of the first in its tensor-parallel group."""
        return self.gather(value)[:: self.tensor.size]

    def barrier(self, purpose: str, advice: str = _ADVICE, *, among: Group | None = None) -> None:
        """Waits for every rank, or for the tensor-parallel group. Raises once one has gone on to something else."""
        if (group := among or self.world).size > 1:
            self._barriers[group.members].wait(purpose, advice)

    def exchange(self) -> Exchange:
        """Is for one thread besides training's. Call it once."""
        return Exchange(self._store if self.size > 1 else None, self.rank, self.size, self._timeout.total_seconds())

    def _has_failed(self) -> bool:
        return self._store.check(["failure"])

    def _notice(self, topic: str, message: str) -> None:
        """Most arise on every rank, and belong in the output of the first. So the others hold theirs for a while."""
        if self.rank:
            self._held_notices.setdefault(topic, message)
        else:
            self._show_unless_shown(topic, message)

    def show_held_notices(self) -> None:
        """Call it after a collective, by which time rank 0 has shown those that it shares."""
        held, self._held_notices = self._held_notices, {}
        for topic, message in held.items():
            self._show_unless_shown(topic, f"On rank {self.rank}: {message}")

    def _show_unless_shown(self, topic: str, message: str) -> None:
        with suppress(dist.DistError):
            if not self._loss_of_store and self._store.add(f"notice/{topic}", 1) > 1:
                return
        warnings.warn(message, MemOptWarning, stacklevel=4)

    @contextmanager
    def failing_together(self, work: str = "the other ranks") -> Iterator[None]:
        """An error on any rank within this context is raised on all. There must be no collective inside."""
        try:
            yield
        except Exception as error:
            self._gather_failures(self._pack(error), work)
            raise
        for packed in self._gather_failures(None, work):
            if packed:
                raise pickle.loads(packed)

    def _gather_failures(self, own: bytes | None, work: str) -> list[bytes | None]:
        """SIGTERM lets the work finish, which may be the save that it asks for. The run stops right after."""
        if self.size == 1:
            return [own]
        with announcing(work if self.rank < 2 else None):  # one speaks for all, and rank 0 is often the one at work
            return self.gather(own)

    @contextmanager
    def writing(self, destination: Any) -> Iterator[None]:
        """A failure to write on any rank is raised on all."""
        with self.failing_together(f"{destination} to be written"):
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
            except dist.DistError as error:  # the rank that hosts it may just have finished first
                if done.wait(_SECONDS_TO_FAIL_TOGETHER):
                    return
                self._loss_of_store = error
            if needs_abort:
                abort_device_collectives()

        thread = threading.Thread(target=watch, name="memopt-watchdog", daemon=True)
        self._watchdog = thread if needs_abort else None
        thread.start()
        try:
            with ExitStack() as stack:
                stack.callback(self.show_held_notices)
                stack.enter_context(routing_notices(self._notice))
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
        with announcing("the other ranks to hear of this one's failure"):
            return self._spread(error)

    def _spread(self, error: Exception) -> Exception | None:
        cause = _explained(error, self._loss_of_store)
        try:
            if not self._has_failed():
                # NCCL's collectives are queued, so a rank can fail with some pending that no other will ever join.
                place = f"failed/{device_collectives_issued()}"
                self._store.add(place, 1)
                if wait_until(lambda: self._store.add(place, 0) == self.size, _SECONDS_TO_FAIL_TOGETHER):
                    return None
                if self._watchdog:  # its abort can hang
                    traceback.print_exception(error)
            own = self._pack(cause)
            first = self._store.compare_set("failure", "", own)
            cause = cause if first == own else pickle.loads(first)
            self._store.add("informed", 1)
        except dist.DistError as loss:
            self._loss_of_store = self._loss_of_store or loss
            cause = _explained(error, loss) if isinstance(loss, SilentStoreError) else cause
        close_gloo_connections()
        with suppress(dist.DistError, Terminated), waiting(None):  # the error is still to be raised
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


def _explained(error: Exception, loss_of_store: Exception | None) -> Exception:
    """A rank that is killed or frozen reports nothing, and the others see only their connections close or time out."""
    if isinstance(error, SilentStoreError):
        return RankError(str(error))
    if isinstance(loss_of_store, SilentStoreError):
        return RankError(f"{loss_of_store} This rank saw: {error}")
    is_cut_off = isinstance(error, dist.DistNetworkError) or re.search(r"gloo.*(by peer|Broken pipe)", str(error))
    if is_cut_off or loss_of_store:
        return RankError(f"Another rank has died, perhaps killed for lack of memory. This one saw: {error}")
    return error
