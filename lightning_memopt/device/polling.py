"""Repeats a check on a thread, for the code that has no hook: a callback, a save, or one large operator."""

import threading
from collections.abc import Callable


class Poller:
    """Calls `check` until it is closed. That returns the seconds until the next call, or None to end."""

    def __init__(self, name: str, check: Callable[[], float | None]) -> None:
        self._wake, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._repeat, args=(check,), name=f"memopt-{name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _repeat(self, check: Callable[[], float | None]) -> None:
        while not self._is_closed and (seconds := check()) is not None:
            if self._wake.wait(seconds):
                self._wake.clear()
