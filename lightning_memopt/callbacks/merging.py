"""Merges shards in the background, and does what must wait for a merge after it."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from lightning_memopt.checkpoint import aggregation, detection, folders
from lightning_memopt.checkpoint.atomic import atomic_copy, duplicate
from lightning_memopt.checkpoint.formats import safetensors
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.errors import CheckpointError, listed
from lightning_memopt.waiting import Terminated, waiting

_SECONDS_TO_STOP = 2.0  # in which a merge that is given up reaches its next chunk, and removes its partial file


class Merger:
    """Works on one thread, in order. After a failure it does nothing more, so nothing is removed.

    Neither does it once SIGTERM has ended a wait for it. The shards resume as they are, and the next run merges them.
    """

    def __init__(self, *, with_safetensors: bool) -> None:
        self.failure: CheckpointError | None = None
        self.merged = 0
        self.is_terminated = self._has_ended = False
        self._with_safetensors = with_safetensors
        self._jobs: queue.Queue[tuple[str, Callable[[], None]] | None] = queue.Queue()
        self._pending: list[Path] = []
        self._linked: list[Path] = []  # to be removed once no link leads to them
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="memopt-merger", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def is_pending(self, destination: Path) -> bool:
        return destination in self._pending

    def merge(self, shards: Path, destination: Path, last: Path | None = None, *, as_link: bool = True) -> None:
        """`last` becomes a link to the result, or a copy, before the shards go. So a kill cannot leave it behind."""
        self._pending.append(destination)
        what = f"{shards} could not be merged into {destination.name}. The shards are kept, and resume as they are"
        self._jobs.put((what, lambda: self._merge(shards, destination, last, as_link)))

    def await_write(self, written: Future[None]) -> None:
        """What is asked for from now on waits for a save in the background, and is left undone if that fails."""
        self._jobs.put(("A save failed", written.result))

    def remove(self, path: Path) -> None:
        self._jobs.put((f"{path} could not be removed", lambda: self._remove_unless_linked(path)))

    def link(self, target: Path, link: Path) -> None:
        self._jobs.put((f"{link} could not be linked", lambda: self._link(target, link)))

    def wait_until_pending(self, count: int) -> None:
        with self._waiting(), self._changed:
            self._changed.wait_for(lambda: len(self._pending) <= count or self.failure or self.is_terminated)

    def finish(self) -> None:
        self._jobs.put(None)
        with self._waiting(), self._changed:  # a `join` that is interrupted takes the thread for ended
            self._changed.wait_for(lambda: self._has_ended or self.is_terminated)
        self._thread.join(_SECONDS_TO_STOP)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            with waiting(f"the shards of {listed(map(str, self._pending)) or 'a checkpoint'} to be merged"):
                yield
        except Terminated:
            self.is_terminated = True

    def _go_on(self, *_: object) -> None:
        if self.is_terminated:
            raise Terminated

    def _files(self, checkpoint: Path) -> list[Path]:
        return [checkpoint.with_suffix(safetensors.SUFFIX)] * self._with_safetensors + [checkpoint]

    def _merge(self, shards: Path, destination: Path, last: Path | None, as_link: bool) -> None:
        try:
            self._write(shards, destination)
        except (OSError, CheckpointError):
            # A job that starts in this folder merges all waiting shards, and removes them once their file is whole.
            if folders.is_taken(shards) or not destination.exists():
                raise
        if last and last != destination:
            for file, last_file in zip(self._files(destination), self._files(last), strict=True):
                (folders.link if as_link else atomic_copy)(file, last_file)
        folders.remove(shards)
        self._pending.remove(destination)
        self.merged += 1

    def _write(self, shards: Path, destination: Path) -> None:
        is_merged = shards.is_file()  # the strategy had nothing to shard
        if self._with_safetensors or not is_merged:
            state = detection.read(shards, Hints(), keeps_objects=True)
            aggregation.warn_of_omissions(state, weights_alone=is_merged)
            for file in self._files(destination)[: -1 if is_merged else None]:
                aggregation.write(state, file, self._go_on)
        if is_merged:
            duplicate(shards, destination)

    def _remove_unless_linked(self, path: Path) -> None:
        """ModelCheckpoint removes the old file before it moves `last`, and a kill in between would leave no `last`."""
        if is_local(path) and any(
            other.is_symlink() and other.resolve() == path.resolve() for other in path.parent.iterdir() if other != path
        ):
            self._linked.append(path)
            return
        for file in self._files(path):
            folders.remove(file)

    def _link(self, target: Path, link: Path) -> None:
        for target_file, link_file in zip(self._files(target), self._files(link), strict=True):
            folders.link(target_file, link_file)
        linked, self._linked = self._linked, []
        for path in linked:
            self._remove_unless_linked(path)

    def _work(self) -> None:
        for what, job in iter(self._jobs.get, None):
            try:
                if not (self.failure or self.is_terminated):
                    job()
            except Terminated:
                pass
            except Exception as error:
                self.failure = CheckpointError(f"{what}: {error}")
            with self._changed:
                self._changed.notify_all()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
