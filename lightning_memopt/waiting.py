"""Makes a long wait say what it is for, and lets SIGTERM end it."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_UNTIL_LONG = 4.0


class Terminated(SystemExit):
    """SIGTERM has ended a wait."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def announcing(purpose: str | None, then: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Prints "Waiting for `purpose`." if the context lasts long. Pass None on the ranks that leave that to another."""

    def announce() -> None:
        if purpose:
            print(f"Waiting for {purpose}.", file=sys.stderr, flush=True)
        then()

    timer = threading.Timer(_SECONDS_UNTIL_LONG, announce)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def waiting(purpose: str | None) -> Iterator[None]:
    """Announces a long wait. If SIGTERM comes during one, its handler runs as usual, and then `Terminated` is raised.

    A short wait is left to finish, so that a run still saves before it stops. Python handles a signal in a sleep, a
    lock or a system call, but not in a collective.
    """
    usual, thread = signal.getsignal(signal.SIGTERM), threading.current_thread()
    if not callable(usual) or thread is not threading.main_thread():  # with no handler the signal ends the process
        with announcing(purpose):
            yield
        return
    is_long = is_signalled = is_over = False

    def handle(*details: Any) -> None:
        nonlocal is_signalled, is_over
        was_signalled, is_signalled = is_signalled, True
        if not was_signalled:
            usual(*details)
        if is_long and not is_over:
            is_over = True
            raise Terminated

    def turn_long() -> None:
        nonlocal is_long
        is_long = True
        if is_signalled and thread.ident:
            signal.pthread_kill(thread.ident, signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
    try:
        with announcing(purpose, turn_long):
            try:
                yield
            finally:
                is_over = True
    finally:
        signal.signal(signal.SIGTERM, usual)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 5e-5
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)
    return True
