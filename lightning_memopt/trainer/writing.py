"""Takes a checkpoint to its place: at once, or from a snapshot while training goes on."""

import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memopt._compat.lightning import base_io, has_default_io
from lightning_memopt._compat.torch import STORAGES
from lightning_memopt.checkpoint import aggregation, detection, folders, torch_writer
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import as_path, identity
from lightning_memopt.checkpoint.rank_files import Lengths, RankFiles
from lightning_memopt.checkpoint.torch_writer import Pickled
from lightning_memopt.errors import CheckpointError
from lightning_memopt.trainer.background import Background
from lightning_memopt.trainer.run import Run
from lightning_memopt.trainer.staging import Snapshot, Space

Together = Callable[[Callable[[], Any], Callable[[list[Any]], Any]], Any]


class Writing:
    """Build it, and call each method, on every rank. `written` gains the identity of each checkpoint."""

    def __init__(self, run: Run, written: set[Hashable]) -> None:
        self.background = Background(run.ranks, run.notices)
        self._run, self._written = run, written
        self.space = Space(run.session)

    def file(self, checkpoint: dict[str, Any], url: Any, storage_options: Any, *, later: bool) -> None:
        """Only rank 0 writes."""
        trainer, ranks = self._run.trainer, self._run.ranks
        plugin = None if has_default_io(trainer) and storage_options is None else base_io(trainer)
        pickles: list[Pickled] = []

        def pickled() -> list[Pickled]:
            pickles.extend([] if ranks.rank else [torch_writer.pickled_as_by_torch(checkpoint)])
            return pickles

        if later and (snapshot := self._snapshot(pickled)):
            place = url if plugin else as_path(url).absolute()  # the process may change its folder meanwhile
            self.background.write(url, partial(self._write_snapshot, snapshot, pickles, place, plugin, storage_options))
            return
        with ranks.writing(url):
            if ranks.rank == 0 and plugin:
                plugin.save_checkpoint(checkpoint, url, storage_options=storage_options)
            elif ranks.rank == 0:
                lightning_format.write(checkpoint, url)
                self._written.add(identity(as_path(url)))

    def _write_snapshot(self, snapshot: Snapshot, pickles: list[Pickled], url: Any, plugin: Any, options: Any) -> None:
        try:
            self.background.raise_failure()
            with self._naming(url):
                if pickles and plugin:
                    with snapshot.unpickled() as checkpoint:
                        plugin.save_checkpoint(checkpoint, url, storage_options=options)
                elif pickles:
                    with lightning_format.replacing(as_path(url)) as file:
                        pickles[0].write(file)
                    self._written.add(identity(as_path(url)))
        finally:
            snapshot.release()

    def shards(self, files: RankFiles, url: Any, *, later: bool, merging: bool) -> None:
        """The folder takes its name once every rank's files are whole. With `merging` it becomes one file instead."""
        destination, exchange = as_path(url).absolute(), self.background.exchange
        if not (later and (snapshot := self._snapshot(files.pickles))):
            self._write_folder(files, destination, partial(self._together, destination), merging)
            return

        def together(work: Callable[[], Any], then: Callable[[list[Any]], Any]) -> Any:
            return exchange.together(self._naming(destination)(work), self._naming(destination)(then))

        def job() -> None:
            try:
                with exchange.taking_part():
                    exchange.together(self.background.raise_failure, bool)
                    self._write_folder(files, destination, together, merging, snapshot.release)
            finally:
                snapshot.release()

        self.background.write(url, job)

    def _write_folder(
        self, files: RankFiles, destination: Path, together: Together, merging: bool, release: Callable[[], Any] = bool
    ) -> None:
        draft = together(lambda: None, lambda _: folders.begin(destination, is_hidden=merging))
        inner = as_path(draft.inner)

        def finish(lengths: list[Lengths]) -> None:
            files.finish(inner, lengths)
            release()
            if merging:
                aggregation.write_as_checkpoint(detection.read(inner, Hints(), keeps_objects=True), destination)
                self._written.add(identity(destination))
            else:
                self._written.add(identity(folders.publish(inner, destination)))

        try:
            together(partial(files.write, inner), finish)
        finally:
            if self._run.ranks.rank == 0:
                folders.finish(as_path(draft.partial), inner)

    def _together(self, destination: Path, work: Callable[[], Any], then: Callable[[list[Any]], Any]) -> Any:
        """Is `Exchange.together` for training's own thread."""
        ranks = self._run.ranks
        with ranks.writing(destination):
            own = work()
        results = ranks.gather(own)
        with ranks.writing(destination):
            outcome = None if ranks.rank else then(results)
        return ranks.gather(outcome)[0]

    def _snapshot(self, pickles: Callable[[], Sequence[Pickled]]) -> Snapshot | None:
        """Returns None on all ranks if any cannot take one. The caller then writes at once."""
        STORAGES.require()
        snapshot = obstacle = None
        if not self.background.pending:
            self.space.pinned_bytes = 0
        with self._run.ranks.failing_together():
            try:
                snapshot = Snapshot(pickles(), self.space)
            except OSError as error:
                obstacle = f"{error.strerror or error}. Put offload_path, or else default_root_dir, on a disk with room"
            except (pickle.PicklingError, TypeError, AttributeError) as error:  # a CheckpointIO may not need to
                obstacle = f"it cannot be pickled ({error})"
        if not (obstacle := next(filter(None, self._run.ranks.gather(obstacle)), None)):
            return snapshot
        self._run.notices.say(
            "staging", f"Training waits while a checkpoint is written, as it has no copy: {obstacle}."
        )
        self.background.wait()
        return None

    @contextmanager
    def _naming(self, destination: Any) -> Iterator[None]:
        """The error comes up in a later step, so it must say what it is about."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, OSError | CheckpointError) else repr(error)
            raise CheckpointError(
                f"{destination} could not be written by rank {self._run.ranks.rank}: {cause}"
            ) from error
