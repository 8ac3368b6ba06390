"""Lists the user's files: each one once, whatever links lead to it, and none that a run has written."""

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from zlib import error as ZlibError

from lightning_memopt.checkpoint import detection
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.errors import MemOptError
from lightning_memopt.inputs import model_files

CACHE = "memopt-cache"  # the folder within `data.cache_dir`
CONFIG, FINISHED, INPUTS, METRICS, PREVIOUS = "config.yaml", "finished", "inputs.json", "metrics.json", "previous"
CONFIG_HEADING = b"# The config of this run, as `memopt train` resolved it.\n"

_OF_A_RUN = {CONFIG, FINISHED, INPUTS, METRICS, PREVIOUS, "checkpoints", "logs"}
_OF_A_LOGGER = re.compile(r"hparams\.yaml|metrics\.csv|checkpoints|events\.out\..*|(fit|validate|test|predict)-.*\.txt")
_HIDDEN = re.compile(r"\..*|__MACOSX")
_NOT_DATA = re.compile(r"_SUCCESS|(README|LICEN[CS]E)(\.\w+)?|Thumbs\.db|desktop\.ini", re.IGNORECASE)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, ZlibError) as error:
        raise MemOptError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def is_pattern(location: str) -> bool:
    return glob.escape(location) != location and not os.path.lexists(local_path(location))


def files_at(location: str, most: int | None = None, prefers: Callable[[Path], bool] = bool) -> list[Path]:
    """Returns a file, the matches of a pattern, or the files anywhere in a folder. They are sorted."""
    path = local_path(location)
    files: Iterable[Path] = [path]
    if is_pattern(location):
        root = _root_of(path)
        files = filter(Path.is_file, _without_outputs(root, _matches(root, path.parts[len(root.parts) :])))
    elif os.path.isdir(path):  # noqa: PTH112, as `is_dir` raises without permission
        files = (folder / entry.name for folder, entries in _walk(path) for entry in entries)
    return _once(islice(files, most), prefers)


def checkpoint_files(location: str) -> list[Path]:
    """Of a folder with several steps, returns those of the one that is read. In a bucket it lists none."""
    if "://" in location:
        return []
    found = detection.locate(local_path(location))[1]
    return sorted(filter(Path.is_file, found.rglob("[!.]*"))) if found.is_dir() else [found]


def names_within(location: str, files: Iterable[Path]) -> list[str]:
    """Returns the names of files at `location`, without the part that it spells out."""
    depth = len(_root_of(local_path(location)).absolute().parts)
    return ["/".join(file.absolute().parts[depth:]) for file in files]


def file_id(path: Path) -> Hashable:
    """Is the same for all the names of a file."""
    with suppress(OSError):
        if (status := path.stat()).st_ino:  # some mounted stores have none
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


def _once(files: Iterable[Path], prefers: Callable[[Path], bool]) -> list[Path]:
    """Of a file's names it keeps a preferred one, and of those the first that is no link."""
    first: dict[Hashable, Path] = {}
    for file in sorted(files, key=lambda file: (not prefers(file), os.path.islink(file), file)):  # noqa: PTH114
        first.setdefault(file_id(file), file)
    return sorted(first.values())


def _walk(root: Path) -> Iterator[tuple[Path, list[os.DirEntry[str]]]]:
    """Yields each folder with its files. Links come last, so a folder that is there by itself has its own name."""
    seen = set(map(file_id, root.resolve().parents))  # a link to one of these is a loop
    folders = deque([root])
    while folders:
        if (key := file_id(folder := folders.popleft())) in seen:
            continue
        seen.add(key)
        with reading(folder), os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
            outputs = _outputs_in(folder, set(entries), is_root=folder == root)
        kept = [entries[name] for name in sorted(entries.keys() - outputs) if not _HIDDEN.fullmatch(name)]
        inner = {entry.name for entry in kept if _is_folder(entry)}
        for name in sorted(inner):
            (folders.append if entries[name].is_symlink() else folders.appendleft)(folder / name)
        yield folder, [entry for entry in kept if entry.name not in inner and not _NOT_DATA.fullmatch(entry.name)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112, as a link may lead to itself


def _outputs_in(folder: Path, names: set[str], *, is_root: bool) -> set[str]:
    """Returns those of the folder's entries that belong to a run, a logger, a cache or a model."""
    outputs = {CACHE, "memopt-check.json", *(name for name in names if name.endswith(".ckpt"))}
    is_run = CONFIG in names and (folder / CONFIG).read_bytes().startswith(CONFIG_HEADING)
    is_log = folder.name.startswith("version_") and all(map(_OF_A_LOGGER.fullmatch, names))
    is_old_cache = "dataset_info.json" in names and any(name.startswith("generator-train") for name in names)
    if (is_run or is_log or is_old_cache or "multirun.yaml" in names) and not is_root:
        return names
    if is_run:
        outputs |= _OF_A_RUN | set(filter(_OF_A_LOGGER.fullmatch, names))
    if model_files.MANIFEST in names or any(map(model_files.ENTRY.fullmatch, names)):
        outputs |= {name.partition("/")[0] for name in model_files.of_saved_model(folder)}
    return outputs


def _root_of(pattern: Path) -> Path:
    """Returns the part before the first wildcard."""
    return next(path for path in (pattern, *pattern.parents) if not is_pattern(str(path)))


def _matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """As `glob`, whose `**` would follow a loop of links."""
    if not parts:
        yield folder
    elif parts[0] == "**":
        for inner, _ in _walk(folder) if folder.is_dir() else ():
            yield from _matches(inner, parts[1:] or ("*",))
    else:
        for name in glob.glob(parts[0], root_dir=folder):  # noqa: PTH207, as `Path.glob` matches hidden files
            yield from _matches(folder / name, parts[1:])


def _without_outputs(root: Path, paths: Iterable[Path]) -> Iterator[Path]:
    outputs: dict[Path, set[str]] = {}
    for path in paths:
        for inner in [path, *path.parents][: len(path.parts) - len(root.parts)]:
            if (folder := inner.parent) not in outputs:
                with reading(folder):
                    names = {entry.name for entry in folder.iterdir()}
                    outputs[folder] = _outputs_in(folder, names, is_root=folder == root)
            if inner.name in outputs[folder]:
                break
        else:
            yield path
