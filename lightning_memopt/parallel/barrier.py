"""A barrier that raises as soon as a rank has passed it by, where a collective would hang until its time-out."""

import json
import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from lightning_memopt._compat.torch import collectives_issued
from lightning_memopt.errors import RankError
from lightning_memopt.parallel.store import Store
from lightning_memopt.waiting import wait_until, waiting

_SECONDS_UNTIL_ASKING = 0.2
_SECONDS_TO_BE_SURE = 1.0  # gloo also counts `send` and `recv`, so a rank that only looks ahead may yet arrive
_SECONDS_UNWATCHED = 60.0


class Barrier:
    """Goes through the rendezvous store, which still answers when collectives no longer line up.

    A rank that waits says how many collectives it has begun. One that has begun more is blocked in a collective that
    the first has not joined, and so will never arrive. Its watchdog thread says so by calling `answer`.
    """

    def __init__(
        self,
        store: Store,
        members: range,
        groups: Mapping[str, Any],
        timeout: timedelta,
        has_failed: Callable[[], bool],
    ) -> None:
        self._has_failed = has_failed
        self.is_watched = False
        self._store, self._size, self._groups = store, len(members), groups
        self._name, self._question = f"barrier {members}", f"waiting {members}"
        # The others may be waiting in a collective. Give up first, so that they hear the cause and not a time-out.
        self._patience = 0.8 * timeout.total_seconds()
        self._passed = 0
        self._key: str | None = None  # of the barrier that this rank is at
        self._previous: str | None = None

    def wait(self, purpose: str, advice: str) -> None:
        key = self._key = f"{self._name}/{self._passed}/{purpose}"
        try:
            place = self._store.add(key, 1)
            is_last, awaited = place == self._size, f"the other ranks. {purpose} needs all of them"
            if not (is_last or self._all_arrive(key, awaited if place == 1 else None)):
                self._store.add(key, -1)
                raise RankError(f"{purpose} needs every rank, and not all have come. {advice}")
            self._passed += 1
        finally:
            self._key = None
        if is_last and self._previous:  # which all have left by now
            self._store.delete_key(self._previous)
        self._previous = key

    def answer(self) -> None:
        if not self._store.check([self._question]):
            return
        token, key, passed, theirs = json.loads(self._store.get(self._question))
        is_ahead = any(count > theirs.get(group, count) for group, count in self._counts().items())
        own_key = self._key
        if (own_key != key if own_key else is_ahead) and self._passed == passed:
            self._store.set(f"absent/{token}", "")

    def _counts(self) -> dict[str, int]:
        """Returns them by the name of the group, since only ranks that share one can be compared in it."""
        return dict(zip(self._groups, collectives_issued(list(self._groups.values())), strict=True))

    def _all_arrive(self, key: str, awaited: str | None) -> bool:
        def have_arrived() -> bool:
            return self._store.add(key, 0) == self._size

        if wait_until(have_arrived, _SECONDS_UNTIL_ASKING):
            return True
        token = uuid.uuid4().hex
        question = json.dumps([token, key, self._passed, self._counts()])

        def is_decided() -> bool:
            self._store.set(self._question, question)
            return have_arrived() or self._store.check([f"absent/{token}"]) or self._has_failed()

        patience = self._patience if self.is_watched else min(self._patience, _SECONDS_UNWATCHED)
        with waiting(awaited):
            wait_until(is_decided, patience)
        return wait_until(have_arrived, _SECONDS_TO_BE_SURE)
