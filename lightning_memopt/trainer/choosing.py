"""Finds what `ckpt_path="last"` and a requeued job resume from, where Lightning would miss it or take half a save."""

import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.files import reading
from lightning_memopt.checkpoint.paths import as_path, is_local

_REQUEUED = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def run_choosing(trainer: Trainer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, which is all of a `fit`, `validate`, `test` or `predict`."""
    lightning.renew_file_systems(trainer)
    is_possible = not lightning.obstacle_to(lightning.CHOOSING, trainer)
    if not is_possible and _saves_to_url(trainer):
        lightning.require(lightning.CHOOSING, trainer)
    with lightning.parsing_ckpt_path(trainer, partial(_chosen, trainer)) if is_possible else nullcontext():
        return function(*args, **kwargs)


def _saves_to_url(trainer: Trainer) -> bool:
    places = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    return any("://" in str(place) for place in (trainer.default_root_dir, *places))


def _chosen(trainer: Trainer, given: Any, parse: Callable[[], Any]) -> Any:
    """Lightning's `parse` chooses from our listings. It goes by a file's time, so a folder shows its `latest`."""
    outer: dict[str, str] = {}

    def find_last(found: list[Path], own: Callable[[Trainer], set[str]], _: Trainer) -> set[str]:
        theirs = [as_path(url) for url in own(trainer) if "://" in url]  # as AggregateCheckpoint's shards that wait
        outer.update(chosen := {str(_commit_of(path)): str(path) for path in theirs or found})
        return set(chosen)

    with ExitStack() as stack:
        wants_last = given == "last" or (given is None and lightning.callbacks_of(trainer, "OnExceptionCheckpoint"))
        for callback in lightning.callbacks_of(trainer, "ModelCheckpoint") if wants_last else ():
            if not is_local(folder := as_path(lightning.checkpoint_folder(callback, trainer))):
                with reading(folder):
                    found = _last_in(folder, callback)  # this raises what Lightning would take for absence
                stack.enter_context(lightning.finding_last(callback, folder, partial(find_last, found)))
        if given == "hpc" or (given is None and lightning.is_under_slurm(trainer)):
            stack.enter_context(lightning.with_hpc_version(trainer, _latest_requeue(as_path(trainer.default_root_dir))))
        url = parse()
    return outer.get(url, url) if isinstance(url, str) else url


def _last_in(folder: Path, callback: Any) -> list[Path]:
    """Returns the newest, if any. A store counts whole seconds, so the version breaks a tie."""
    pattern = re.compile(rf"{callback.CHECKPOINT_NAME_LAST}(?:-v(\d+)$)?")
    matches = {path: pattern.match(path.stem) for path in folder.glob(f"*{callback.FILE_EXTENSION}")}
    versions = {path: int(match[1] or 0) for path, match in matches.items() if match and folders.is_taken(path)}
    return sorted(versions, key=lambda path: (_commit_of(path).stat().st_mtime, versions[path]))[-1:]


def _commit_of(path: Path) -> Path:
    return path if path.is_file() else path / folders.LATEST


def _latest_requeue(root: Path) -> int | None:
    with reading(root):
        matches = {path: _REQUEUED.fullmatch(path.name) for path in root.glob("hpc_ckpt_*")}
        return max((int(match[1]) for path, match in matches.items() if match and folders.is_taken(path)), default=None)
