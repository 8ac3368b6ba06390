"""Ctrl-C and a closed terminal act as SIGTERM does. A second Ctrl-C ends the job at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from lightning_memopt.cli.launching import is_speaker

EXIT_INTERRUPTED = 128 + signal.SIGINT

_SECONDS_OF_AN_ECHO = 0.05  # a wrapper such as `timeout` passes on a signal that the terminal has also sent
_received: list[int] = []
_listening: list[int] = []  # the descriptor that this process's signals are written to


def exit_status() -> int:
    """Of a job that a signal has stopped."""
    return 128 + (_received[0] if _received else signal.SIGTERM)


@contextmanager
def as_sigterm() -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    if _listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    _received.clear()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGHUP):
            if (usual := signal.getsignal(number)) in (signal.default_int_handler, signal.SIG_DFL, _pass_on):
                signal.signal(number, _pass_on)
                stack.callback(signal.signal, number, usual)
        stack.enter_context(_counting_interrupts())
        yield


def _pass_on(number: int, _: Any) -> None:
    if not _listening:  # a forked helper, which has to last until its parent has saved
        return
    is_training = callable(signal.getsignal(signal.SIGTERM))
    if number == signal.SIGINT and not is_training:
        raise KeyboardInterrupt
    if number == signal.SIGINT and not _received and is_speaker():
        with suppress(OSError):  # `print` may be what the signal has interrupted
            os.write(2, b"\nStopping after this step, to save. Press Ctrl-C again to end at once.\n")
    _received.append(number)
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def _counting_interrupts() -> Iterator[None]:
    """A handler waits for the main thread, which may be in a collective. This thread hears of a signal at once."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    usual = signal.set_wakeup_fd(told)
    _listening.append(told)
    threading.Thread(target=_end_at_the_second, args=(heard,), name="memopt-signals", daemon=True).start()
    try:
        yield
    finally:
        _listening.clear()
        signal.set_wakeup_fd(usual)
        os.write(told, b"\0")  # a forked process may keep the pipe open
        os.close(told)


def _end_at_the_second(heard: int) -> None:
    first = None
    while number := os.read(heard, 1)[0]:
        if number == signal.SIGINT and time.monotonic() > (first := first or time.monotonic()) + _SECONDS_OF_AN_ECHO:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os._exit(EXIT_INTERRUPTED)
    os.close(heard)


def _stop_listening() -> None:
    """A forked process, such as a loader's worker, would have its signals counted as its parent's."""
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_stop_listening)
