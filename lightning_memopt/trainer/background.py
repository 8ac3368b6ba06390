"""Writes checkpoints on a thread of each rank, and tells training what has become of them."""

from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from lightning_memopt.errors import Notices
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.waiting import Terminated, announcing, waiting

_SECONDS_BETWEEN_LOOKS = 0.5  # at the other ranks, one of which may have died
_PATIENCE_AFTER_FAILURE = 10.0


class Background:
    """Does its jobs in order. After a failure it skips the rest, so nothing is removed for a save that never came."""

    def __init__(self, ranks: Ranks, notices: Notices) -> None:
        self.exchange = ranks.exchange()
        self.pending: list[Any] = []  # the destinations, which are the same on all ranks
        self._ranks, self._notices = ranks, notices
        self._pool = ThreadPoolExecutor(1, "memopt-writer")
        self._latest: Future[None] | None = None
        self._failure: BaseException | None = None
        self._afterwards: list[Callable[[], None]] = []

    def write(self, destination: Any, job: Callable[[], None]) -> None:
        """Every rank must call it. The job runs even after a failure, to raise that on the other ranks too."""
        self.pending.append(destination)
        self._latest = self._pool.submit(self._work, job)

    def then(self, job: Callable[[], None]) -> Future[None]:
        """Does it after the pending writes, or at once if there are none. One rank may call it alone."""
        if self.pending:
            self._latest = self._pool.submit(self._work, self.raise_failure, job)
            return self._latest
        job()
        (done := Future[None]()).set_result(None)
        return done

    def afterwards(self, action: Callable[[], None]) -> None:
        """Like `then`, but on training's thread, once that finds the writes done."""
        self._afterwards.append(action) if self.pending else action()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _work(self, *steps: Callable[[], None]) -> None:
        try:
            for step in steps:
                step()
        except BaseException as error:
            self._failure = self._failure or error
            raise

    def check(self) -> None:
        """Raises on every rank if a write has failed on any. While one is pending, every rank must call it."""
        if not (self.pending and self._latest):
            return
        is_busy, has_failed = self._ranks.world.highest([not self._latest.done(), bool(self._failure)])
        if has_failed:
            futures.wait([self._latest])
            failure, self._failure, self.pending, self._afterwards = self._failure, None, [], []
            with self._ranks.failing_together():
                if failure:
                    raise failure
        if not is_busy:
            self._settle()

    def wait(self) -> None:
        """Like `check`, until no write is pending. SIGTERM lets them finish, as it does an ordinary save."""
        if self.pending:
            with announcing(None if self._ranks.rank else f"{self.pending[0]} to be written"):
                while self.pending and self._latest:
                    futures.wait([self._latest], _SECONDS_BETWEEN_LOOKS)
                    self.check()

    def expect_no_rank(self) -> None:
        """Call it when the run has failed. A write still finishes if all ranks are alive."""
        self.exchange.patience = min(self.exchange.patience, _PATIENCE_AFTER_FAILURE)

    def close(self) -> None:
        """Needs no other rank, and does not raise: a write is still pending only if the run has failed."""
        if self.pending and self._latest:
            self.expect_no_rank()
            with suppress(Terminated), waiting(None if self._ranks.rank else f"{self.pending[0]} to be written"):
                futures.wait([self._latest])
            if self._failure:
                self._notices.say("last write", str(self._failure))
            elif self._latest.done():
                self._settle()
        self.pending = []
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _settle(self) -> None:
        actions, self._afterwards, self.pending = self._afterwards, [], []
        for action in actions:
            action()
