"""The contents of the files that a run reads: its data, its base model, and a checkpoint that it began from."""

import os
import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from lightning_memopt.checkpoint.paths import as_path, is_local, is_within, local_path
from lightning_memopt.cli.checking import leaves, references, texts_in
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import ConfigurationError, MemOptError, MemOptWarning
from lightning_memopt.inputs import model_files
from lightning_memopt.inputs.fingerprints import cache_in, fingerprints
from lightning_memopt.inputs.listing import checkpoint_files, file_id, files_at, is_pattern, names_within

# The user's own class may read only a little of a folder that it names, such as the root of all datasets.
_MOST_FILES, _MOST_BYTES = 100_000, 16 << 30
_NO_INPUT = re.compile("cache(_?(dir|path|folder|root))?$|credential|secret|_$")  # the last are Hydra's own keys


class _TooLarge(Exception):
    """Says that a folder is past those limits."""


@dataclass
class Contents:
    """Holds the SHA-256 of each of a setting's files, by its name within the place that the setting names."""

    sha256: dict[str, str] = field(default_factory=dict)
    is_all: bool = True  # else the run writes there too, and only these files count


class Inputs:
    """Raises nothing about files that are missing or cannot be read. The model and the data do, on all ranks."""

    def __init__(self, values: Mapping[str, Any], written: Mapping[str, Any]) -> None:
        """`values` is the resolved config, and `written` has each setting as it was typed."""
        self._values, self._written = values, written
        self._settings = leaves(self._values)
        self._cache = cache_in(self._settings.get("data.cache_dir"))
        self._files: dict[str, dict[str, Path]] = {}
        self._own: list[str] = []  # settings of the user's classes, which may name places to write to
        self.contents: dict[str, Contents] = {}
        for key, files in self._found():
            self._files[key] = self._named(key, files)
            self.contents[key] = Contents(self._fingerprints(self._files[key]), bool(files) or key not in self._own)

    def _found(self) -> Iterator[tuple[str, list[Path]]]:
        for section in filter(self._values.get, ("model", "data")):
            yield from self._read_by(section, self._values[section])
        resuming = [key for key, value in self._settings.items() if str(value).endswith(".ResumeFromShards")]
        for key in ("ckpt_path", *(key.replace("_target_", "path") for key in resuming)):
            if (path := self._settings.get(key)) and path != "last" and not self._is_in_the_run(path):
                yield key, _quietly(partial(checkpoint_files, path)) or []

    def _read_by(self, section: str, arguments: dict[str, Any]) -> Iterator[tuple[str, list[Path]]]:
        """A recipe's class says which files it reads. The user's is taken to read those that its arguments name."""
        ask = getattr(get_object(arguments["_target_"]), "input_files", None)
        declared = (ask and _quietly(partial(ask, arguments))) or {}
        is_own = not arguments["_target_"].startswith("lightning_memopt.")
        for name, value in leaves(arguments).items():
            key = f"{section}.{name}"
            is_output = "export_dir" in references(self._written.get(key))
            if value and name in declared:
                yield key, declared[name]
            elif is_own and texts_in(value) and not (is_output or _NO_INPUT.search(name)):
                self._own.append(key)
                yield key, self._files_named_by(key)

    def _files_named_by(self, key: str) -> list[Path]:
        try:
            return [
                file for text in texts_in(self._settings[key]) for file in _quietly(partial(self._at, key, text)) or ()
            ]
        except _TooLarge:
            limits = f"{_MOST_FILES:,} files or {size(_MOST_BYTES)}"
            message = f"`{key}` names more than {limits}, so a change of their contents is not noticed."
            warnings.warn(message, MemOptWarning, stacklevel=1)
            return []

    def _at(self, key: str, text: str) -> list[Path]:
        path = local_path(text)
        if path.is_file():
            return [path]
        is_place = path.suffix if is_pattern(text) else path.is_dir() and not is_within(Path.cwd(), path)
        if not is_place or file_id(path) == file_id(Path(self._settings["run_dir"])):
            return []
        saved = model_files.of_saved_model(path) if path.is_dir() else ()
        model = [path / name for name in sorted(saved) if (path / name).is_file()]
        if model and key.startswith("model."):
            return model
        files = list(filter(Path.is_file, files_at(text, most=_MOST_FILES + 1)))
        if len(files) > _MOST_FILES or sum(file.stat().st_size for file in files) > _MOST_BYTES:
            raise _TooLarge
        return files + model

    def _is_in_the_run(self, path: str) -> bool:
        return "://" not in path and is_within(as_path(path), as_path(self._settings["run_dir"]))

    def _named(self, key: str, files: list[Path]) -> dict[str, Path]:
        value = self._settings[key]
        if isinstance(value, list):
            return {f"{number}/{file.name}": file for number, file in enumerate(files)}
        return dict(zip(names_within(value, files), files, strict=True))

    def _fingerprints(self, files: Mapping[str, Path]) -> dict[str, str]:
        digests = _quietly(partial(fingerprints, list(files.values()), self._cache))
        return dict(zip(files, digests or (), strict=False))

    def changed_since(self, earlier: Mapping[str, Contents], other_settings: Container[str]) -> dict[str, str]:
        """Says how each file differs, and gives its setting. A place that has none now is not compared."""
        changes = {}
        for key, now in self.contents.items():
            if key in earlier and key not in other_settings and now.sha256:
                before = earlier[key].sha256
                for name in before | now.sha256 if earlier[key].is_all else before:
                    if before.get(name) != now.sha256.get(name):
                        file = self._files[key].get(name) or f"{self._settings[key]}/{name}"
                        changes[f"{_how_it_differs(name, before, now.sha256)} {file}"] = key
        return changes

    def carry_on_from(self, earlier: Mapping[str, Contents], other_settings: Container[str]) -> None:
        """Keeps what earlier starts of this run have found out."""
        for key, before in earlier.items():
            now = self.contents.get(key, Contents()).sha256
            if key in other_settings:
                continue
            if not now:
                self.contents[key] = before
            elif not before.is_all:
                self.contents[key] = Contents({name: now[name] for name in before.sha256 if name in now}, is_all=False)

    def leave_out_writes(self, is_training: bool) -> dict[str, Path]:
        """Takes what has changed since the start for the run's output. Returns one such file for each setting.

        A DataModule writes before training. If one of its files changes later, the user has edited it.
        """
        written = {}
        for key in self._own:
            if before := self.contents[key].sha256:
                now = self._fingerprints(files := self._named(key, self._files_named_by(key)))
                is_edited = is_training and key.startswith("data.")
                kept = {name: digest for name, digest in before.items() if is_edited or now.get(name) == digest}
                if kept != before or (now.keys() - before and self.contents[key].is_all):
                    self.contents[key] = Contents(kept, is_all=False)
                    written[key] = next(
                        (files[name] for name in now if name not in kept), Path(str(self._settings[key]))
                    )
        return written

    def require_spared_by(self, export_dir: str) -> None:
        folder = as_path(export_dir)
        if not is_local(folder) or not folder.is_dir():
            return
        names = model_files.of_saved_model(folder) | model_files.names_in(
            folder, *model_files.PARTS, model_files.VOCABULARY
        )
        replaced = {folder.resolve() / name for name in names}
        last_parts = {path.name for path in replaced}
        for key, files in self._files.items() if replaced else ():
            for file in files.values():
                if file.name not in last_parts and not os.path.islink(file):  # noqa: PTH114, which never raises
                    continue  # to resolve each file of a dataset would take long
                if not replaced.isdisjoint([file.parent.resolve() / file.name, file.resolve()]):
                    raise ConfigurationError(
                        f"export_dir={export_dir} would replace {file}, which this run reads as `{key}` and needs in "
                        "order to resume. Export to another folder."
                    )


def _how_it_differs(name: str, before: Container[str], now: Container[str]) -> str:
    if name not in now:
        return "no"
    return "other contents in" if name in before else "the new file"


def _quietly(find: Callable[[], Any]) -> Any:
    with warnings.catch_warnings(), suppress(MemOptError, OSError, ValueError, RuntimeError):
        warnings.simplefilter("ignore", MemOptWarning)
        return find()
    return None
