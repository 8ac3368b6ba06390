"""Prepared examples as Arrow files. A file's name ends in its SHA-256, so a damaged one is told from a whole one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import partial_path
from lightning_memopt.inputs.fingerprints import fingerprints, sha256_of

Examples = Callable[[], Iterator[dict[str, Any]]]


def cached(examples: Examples, features: dict[str, Any], cache: Path, key: str) -> datasets.Dataset:
    """Runs `examples` unless the cache has them whole, in which case it need not be writable."""
    if not (file := _whole(cache, key)):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{key}.lock"):
            file = _whole(cache, key) or _written(examples, features, cache, key)
    return datasets.Dataset.from_file(str(file))


def _whole(cache: Path, key: str) -> Path | None:
    for file in cache.glob(f"{key}-*.arrow"):
        with suppress(MemOptError):  # it cannot be read
            if file.stem == f"{key}-{fingerprints([file], cache)[0]}":
                return file
    return None


def _written(examples: Examples, features: dict[str, Any], cache: Path, key: str) -> Path:
    folders.remove_abandoned(cache)
    partial = partial_path(cache / key)
    try:
        with ArrowWriter(features=datasets.Features(features), stream=partial.open("wb")) as writer:
            for example in examples():
                writer.write(example)
            writer.finalize()
        return partial.replace(cache / f"{key}-{sha256_of(partial)}.arrow")
    finally:
        partial.unlink(missing_ok=True)
