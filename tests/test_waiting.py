import signal
import threading
import time

import pytest

from lightning_memopt import waiting as module
from lightning_memopt.waiting import Terminated, waiting


@pytest.fixture
def handled(monkeypatch):
    """Holds the signals that have reached a handler like a Trainer's, which only takes a note."""
    monkeypatch.setattr(module, "_SECONDS_UNTIL_LONG", 0.2)
    numbers = []
    before = signal.signal(signal.SIGTERM, handler := lambda number, _: numbers.append(number))
    yield numbers
    assert signal.signal(signal.SIGTERM, before) is handler


def test_a_short_wait_is_silent_and_outlasts_a_signal(handled, capsys):
    with waiting("a lock"):
        signal.raise_signal(signal.SIGTERM)
    time.sleep(0.25)
    assert (handled, capsys.readouterr().err) == ([signal.SIGTERM], "")


@pytest.mark.parametrize("seconds", [0.01, 0.3])
def test_a_long_wait_says_what_it_is_for_and_sigterm_ends_it(handled, capsys, seconds):
    with pytest.raises(Terminated) as ended, waiting("a lock"):
        threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()
        threading.Event().wait(30)
    assert (handled, capsys.readouterr().err, ended.value.code) == ([signal.SIGTERM], "Waiting for a lock.\n", 143)


def test_without_a_handler_the_signal_keeps_its_default_action():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with waiting("a lock"):
        assert signal.signal(signal.SIGTERM, before) is signal.SIG_DFL
