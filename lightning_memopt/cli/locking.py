"""Keeps a second job out of a run's folder: by a lock on a disk, and in a bucket, which has none, by a lease."""

import fcntl
import random
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write, is_abandoned, partial_path, partial_paths
from lightning_memopt.checkpoint.paths import identity, is_local
from lightning_memopt.cli.output import say
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.waiting import waiting

_LOCK = "lock"
_SECONDS_BETWEEN_RENEWALS = 10.0
_SECONDS_OF_A_LEASE = 60.0


def locked(root: Path, *, waits: bool) -> AbstractContextManager[Path | None]:
    """Yields the lease, if it is one. With `waits`, another job is waited for and not refused."""
    return _locked(root, waits) if is_local(root) else _leased(root, waits)


def require_held(lease: Path) -> None:
    """A job that was frozen or cut off must not write over the one that has taken its place."""
    with suppress(OSError):  # the save says what is wrong with the store
        if not lease.exists():
            raise ConfigurationError(f"Another job has taken over {lease.parent}, so this one stops without saving.")


def _taken(root: Path) -> ConfigurationError:
    return ConfigurationError(f"Another job is running in {root}. Give this one its own run_dir.")


@contextmanager
def _writing_in(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"run_dir={root} cannot be written: {error.strerror}.") from error


@contextmanager
def _locked(root: Path, waits: bool) -> Iterator[None]:
    with _writing_in(root):
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / f".{_LOCK}").open("a")
    with lock:
        try:
            with waiting(f"the other job in {root} to end"):
                fcntl.lockf(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _taken(root) from None
        except OSError as error:
            say(f"Nothing keeps a second job out of {root}, which cannot be locked: {error.strerror}.")
        yield


@contextmanager
def _leased(root: Path, waits: bool) -> Iterator[Path]:
    """Each job writes its lease and then looks for others, so of two that start at once at least one sees the other."""
    lease = partial_path(root / _LOCK)
    with ExitStack() as held:
        with _writing_in(root), waiting(f"the other job in {root} to end, or its lease to run out"):
            while True:
                held.enter_context(_renewing(lease))
                if not any(_is_alive(other, lease) for other in partial_paths(root, _LOCK) if other != lease):
                    break
                held.close()
                if not waits:
                    raise _taken(root)
                time.sleep(random.SystemRandom().uniform(1, 2) * _SECONDS_BETWEEN_RENEWALS)
        yield lease


@contextmanager
def _renewing(lease: Path) -> Iterator[None]:
    def write() -> None:
        with atomic_write(lease) as file:
            file.write(str(time.time()).encode())

    def renew() -> None:
        while not done.wait(_SECONDS_BETWEEN_RENEWALS):
            with suppress(OSError):
                if lease.exists():  # else another job has taken over
                    write()

    write()
    done, thread = threading.Event(), threading.Thread(target=renew, name="memopt-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        folders.discard(lease)


def _is_alive(other: Path, own: Path) -> bool:
    """Watches a lease until it is renewed, or else removes it. Its age is by the store's clock."""
    with suppress(FileNotFoundError):
        seen, age = identity(other), own.stat().st_mtime - other.stat().st_mtime
        end = time.monotonic() + _SECONDS_OF_A_LEASE - max(age, 0)
        while time.monotonic() < end and not is_abandoned(other):
            time.sleep(_SECONDS_BETWEEN_RENEWALS / 10)
            if identity(other) != seen:
                return True
        folders.remove(other)
    return False
