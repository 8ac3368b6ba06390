"""Makes Lightning's ModelCheckpoint keep in step with writes that are pending, and with what a bucket shows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import proxy

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.scoped import attributes, methods
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.paths import as_path, is_local, is_within
from lightning_memopt.trainer.background import Background

# What a logger reads to find the files that it uploads.
_FOR_LOGGERS = ("best_k_models", "best_model_path", "best_model_score", "current_score", "last_model_path")


class ModelCheckpoints:
    def __init__(self, background: Background, saving: Callable[[Any, str], AbstractContextManager[None]]) -> None:
        self._background, self._saving = background, saving
        self._changing: set[str] = set()  # what the latest save removes or links, once it is written

    @contextmanager
    def adapting(self, trainer: Trainer, callback: Any) -> Iterator[None]:
        own = lightning.package_of(trainer).callbacks.ModelCheckpoint
        is_usual = type(callback).file_exists is own.file_exists and lightning.has_default_io(trainer)
        with ExitStack() as stack:
            stack.enter_context(lightning.keeping_files(callback, partial(is_foreign, callback)))
            if is_usual:
                stack.enter_context(methods(callback, file_exists=_is_taken))
            if lightning.has_async_io(trainer):
                stack.enter_context(methods(callback, file_exists=partial(self._exists, callback.file_exists)))
                stack.enter_context(lightning.around_files_of(callback, self._save, self._remove, self._link))
            yield

    def _exists(self, exists: Callable[[Any, Trainer], bool], url: Any, trainer: Trainer) -> bool:
        if self._background.pending and str(url) in (*map(str, self._background.pending), *self._changing):
            self._background.wait()
        return exists(url, trainer)

    def _save(self, callback: Any, save: Callable[[Trainer, str], None], trainer: Trainer, url: str) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._saving(callback, url))
            self._changing = self._changing if self._background.pending else set()
            for logger in trainer.loggers:
                tell = partial(self._tell, logger.after_save_checkpoint, callback)
                stack.enter_context(methods(logger, after_save_checkpoint=tell))
            save(trainer, url)
        if callback.save_last == "link" and callback.last_model_path and trainer.is_global_zero:
            # ModelCheckpoint removes the old file first, and a kill in between would leave no `last`.
            self._background.then(partial(folders.link, as_path(url), as_path(callback.last_model_path)))

    def _tell(self, tell: Callable[[Any], None], callback: Any, _: Any) -> None:
        """By the time that the file is there, the callback may name the next."""
        names = {name: copy.copy(getattr(callback, name)) for name in _FOR_LOGGERS}

        def tell_now() -> None:
            with attributes(callback, **names):
                tell(proxy(callback))

        self._background.afterwards(tell_now)

    def _remove(self, remove: Callable[[Trainer, str], None], trainer: Trainer, url: str) -> None:
        self._changing.add(str(url))
        remove(trainer, url)

    def _link(self, trainer: Trainer, target: str, link: str) -> None:
        self._changing.add(str(link))
        if trainer.is_global_zero:
            self._background.then(partial(folders.link, as_path(target), as_path(link)))


def is_foreign(callback: Any, trainer: Trainer, url: str) -> bool:
    """At a URL ModelCheckpoint removes whatever a checkpoint names as its best, also that of another run."""
    if is_local(path := as_path(url)):
        return False
    folder = as_path(callback.dirpath)
    is_inside = is_within(path.parent, folder) and ".." not in path.parts
    return not is_inside or str(path) == str(as_path(trainer.ckpt_path or "."))


def _is_taken(url: Any, trainer: Trainer) -> bool:
    """ModelCheckpoint would take what a killed save has left in a bucket for a checkpoint, and avoid its name."""
    is_taken = trainer.is_global_zero and folders.is_taken(as_path(url))
    return trainer.strategy.reduce_boolean_decision(is_taken, all=False)
