"""Ctrl-C and a closed terminal, on a real terminal."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lightning_memopt.cli.main import main
from lightning_memopt.waiting import wait_until
from tests.cli.project import MINE, assert_as_if_unbroken, make_project, saved, shell, train_here
from tests.cli.toy import Toy

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

CTRL_C = b"\x03"
CHATTY = """
import ctypes, time
from pathlib import Path
from torch.utils.data import DataLoader
from toy import Toy

class Chatty(Toy):
    def training_step(self, rows, index):
        if Path("hold").exists() and (self.current_epoch, index) == (1, 0):
            self.trainer.strategy.barrier()  # a worker that is still starting would die of the signal
            Path("held").touch()
            if Path("hold").read_text() == "stuck":  # as in a collective, where no handler runs
                lock = ctypes.create_string_buffer(64)
                ctypes.CDLL(None).pthread_mutex_lock(lock), ctypes.CDLL(None).pthread_mutex_lock(lock)
            while Path("hold").exists():
                time.sleep(0.01)
        print("a line", flush=True)
        return super().training_step(rows, index)

    def train_dataloader(self):
        usual = super().train_dataloader()
        order = {"shuffle": True} if self.trainer.world_size > 1 else {"sampler": usual.sampler}
        return DataLoader(usual.dataset, usual.batch_size, num_workers=1, prefetch_factor=1, **order)
"""


@contextmanager
def held_in_a_step(*overrides, how="", before=()):
    """Yields the job and its terminal. A shell passes a hangup on to its job, which here leads the session itself."""
    make_project()
    Path("chatty.py").write_text(CHATTY)
    Path("hold").write_text(how)
    command = [
        *before,
        sys.executable,
        "-m",
        "lightning_memopt",
        "train",
        *MINE,
        "model._target_=chatty.Chatty",
        *overrides,
    ]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", "env", "--default-signal", *command], **streams) as job:
        os.close(theirs)
        with os.fdopen(ours, "r+b", buffering=0) as terminal:
            try:
                assert wait_until(lambda: Path("held").exists() or job.poll() is not None, 200)
                assert job.poll() is None, terminal.read(10_000)
                yield job, terminal
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)


def release():
    time.sleep(0.3)
    Path("hold").unlink()


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "hangup"])
@pytest.mark.exhaustive_but("ctrl-c-2", "hangup-1")
def test_it_saves_and_the_same_command_carries_on(number, devices):
    with held_in_a_step(f"trainer.devices={devices}") as (job, terminal):
        if number == signal.SIGINT:
            terminal.write(CTRL_C)
        else:
            terminal.close()
            os.killpg(job.pid, number)
        release()
        assert job.wait(100) == 128 + number
    assert saved()["global_step"] == 4
    train_here("model._target_=chatty.Chatty")
    assert_as_if_unbroken()


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.exhaustive_but("1")
def test_a_second_ctrl_c_ends_a_job_that_is_stuck_and_leaves_its_checkpoint(devices):
    with held_in_a_step(f"trainer.devices={devices}", how="stuck") as (job, terminal):
        processes = psutil.Process(job.pid).children(recursive=True)
        for _ in range(2):
            time.sleep(0.3)
            assert job.poll() is None
            terminal.write(CTRL_C)
        assert job.wait(100) == 128 + signal.SIGINT
        assert processes and wait_until(lambda: not any(map(is_alive, processes)), 100)
    assert saved()["global_step"] == 3


def test_ctrl_c_outside_training_ends_the_command_with_its_status(monkeypatch, capsys):
    make_project()
    monkeypatch.setattr(Toy, "setup", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["train", *MINE, "model._target_=tests.cli.toy.Toy"]) == 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, usual)
    assert "Ctrl-C has ended the command" in capsys.readouterr().err


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.exhaustive
def test_a_job_that_ignores_hangups_outlives_its_terminal():
    with held_in_a_step(before=["env", "--ignore-signal=HUP"]) as (job, terminal):
        terminal.close()
        release()
        assert job.wait(100) == 0
    assert_as_if_unbroken()


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("to", ["the terminal", "a rank"])
def test_ranks_that_begin_within_fit_save_and_end(method, to):
    with held_in_a_step("trainer.devices=2", f"+strategy.start_method={method}") as (job, terminal):
        ranks = [each for each in psutil.Process(job.pid).children() if each.children()]
        if to == "the terminal":
            terminal.write(CTRL_C)
        else:
            ranks[1].terminate()
        release()
        assert job.wait(100) and wait_until(lambda: not any(map(is_alive, ranks)), 100)
    assert saved()["global_step"] == 4
    again = shell(
        f"memopt train {' '.join(MINE)} model._target_=chatty.Chatty trainer.devices=2 +strategy.start_method={method}"
    )
    assert again.returncode == 0, again.stderr
    assert_as_if_unbroken()
