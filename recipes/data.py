"""What the DataModules share: examples are prepared once, cached as Arrow files and memory-mapped."""

import hashlib
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import datasets
import lightning as L
from torch.utils.data import DataLoader

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.inputs import model_files
from lightning_memopt.inputs.fingerprints import cache_in, fingerprints
from lightning_memopt.inputs.listing import file_id, files_at
from lightning_memopt.recipes import cache, tables
from lightning_memopt.recipes.files import find_files
from lightning_memopt.recipes.ranks import together
from lightning_memopt.waiting import waiting

_CACHE_VERSION = 2  # raise it when the same files and settings come to give other examples


def require_positive(**settings: int) -> None:
    for name, value in settings.items():
        if value < 1:
            raise MemOptError(f"data.{name}={value} must be at least 1.")


class PreparedData(L.LightningDataModule):
    """A subclass says how files become examples, and examples a batch. Its constructor reads nothing."""

    suffixes: ClassVar[Container[str]] = tables.FORMATS  # of the files to read in a folder
    num_workers = 0

    def __init__(
        self,
        path: str | None,
        validation_path: str | None,
        validation_share: float,
        batch_size: int,
        cache_dir: str | None,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        if not 0 <= validation_share < 1:
            raise MemOptError(f"data.validation_share={validation_share} must be at least 0, and below 1.")
        self.path, self.validation_path, self.validation_share = path, validation_path, validation_share
        self.batch_size = batch_size
        self._cache = cache_in(cache_dir)
        self._contents = hashlib.sha256().hexdigest()  # of all that has been read
        self._failure: MemOptError | None = None

    @classmethod
    def input_files(cls, settings: Mapping[str, Any]) -> dict[str, list[Path]]:
        """Returns the files that these arguments would have it read, by argument."""
        template = settings.get("chat_template")
        return {
            "path": cls._files(settings.get("path"), settings.get("validation_path")),
            "validation_path": cls._files(settings.get("validation_path"), None),
            "tokenizer": model_files.local_files(
                settings.get("tokenizer"), model_files.TOKENIZER, model_files.VOCABULARY
            ),
            "processor": model_files.local_files(settings.get("processor"), model_files.PROCESSOR),
            "chat_template": [] if template in (None, "plain") else [local_path(template)],
        }

    @classmethod
    def _files(cls, path: str | None, held_out: str | None) -> list[Path]:
        files = [] if path is None else find_files(path, cls.suffixes)
        others = set(map(file_id, files_at(held_out))) if held_out else set()
        return [file for file in files if not others or file_id(file) not in others] or files

    def files(self, path: str | None) -> list[Path]:
        """Validation files among the training files are not trained on, unless nothing else is there."""
        return self._files(path, self.validation_path if path != self.validation_path else None)

    def load(self, path: str | None) -> datasets.Dataset:
        """The examples at `path`, by way of `cached`. `None` stands for a built-in sample."""
        raise NotImplementedError

    def collator(self) -> Callable[[list[dict[str, Any]]], Any]:
        raise NotImplementedError

    def example_batch(self) -> Any:
        """A batch of the largest shapes that the loaders can yield. No data is read."""
        raise NotImplementedError

    def cached(
        self, examples: cache.Examples, features: dict[str, Any], files: list[Path], *key: Any
    ) -> datasets.Dataset:
        """Runs `examples`, unless that was done for the same contents and `key`. Other processes wait for a lock."""
        contents = fingerprints(files, self._cache)
        self._contents = _digest(self._contents, contents)

        def unless_edited() -> Iterator[dict[str, Any]]:
            yield from examples()
            for file, before, after in zip(files, contents, fingerprints(files, self._cache), strict=True):
                if before != after:
                    raise MemOptError(f"{file} changed while it was read. Start again once it is complete.")

        name = _digest(_CACHE_VERSION, type(self).__name__, key, contents, [file.suffixes[-2:] for file in files])
        try:
            with waiting(f"this job or another to prepare the examples in {self._cache}"):
                return cache.cached(unless_edited, features, self._cache, name)
        except OSError as error:
            raise MemOptError(f"data.cache_dir={self._cache.parent} cannot be written: {error}") from error

    @cached_property
    def _splits(self) -> tuple[datasets.Dataset, datasets.Dataset]:
        if self._failure:
            raise self._failure
        examples = self.load(self.path)
        if self.validation_path is not None:
            return examples, self.load(self.validation_path)
        if not self.validation_share:
            return examples, examples.select([])
        cut = len(examples) - max(1, round(len(examples) * self.validation_share))
        if cut < 1:
            raise MemOptError(
                f"{self.path} has too few examples ({len(examples)}) to hold some out for validation. "
                "Add more, or set `data.validation_path`."
            )
        return examples.select(range(cut)), examples.select(range(cut, len(examples)))

    def _sizes(self) -> list[int]:
        return list(map(len, self._splits))

    def prepare_data(self) -> None:
        """One rank of each node does the work here, where Lightning has the others wait without a time limit."""
        try:
            self._sizes()
        except MemOptError as error:
            if not self.trainer or self.trainer.world_size == 1:
                raise
            self._failure = error

    def setup(self, stage: str) -> None:
        together(lambda: self._failure and self._sizes())  # before any other rank reads its way to the same fault
        sizes, contents = zip(*together(lambda: (self._sizes(), self._contents)), strict=True)
        for rank in range(len(sizes)):
            if (sizes[rank], contents[rank]) != (sizes[0], contents[0]):
                has = sum(sizes[rank]) if sizes[rank] != sizes[0] else "others"
                raise MemOptError(
                    f"{self.path} is not the same on every node: rank 0 has {sum(sizes[0])} examples, and rank "
                    f"{rank} has {has}. Each node needs a copy of all the data."
                )

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._splits[0], shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self._splits[1], shuffle=False) if len(self._splits[1]) else []

    def _loader(self, examples: Any, *, shuffle: bool) -> DataLoader[Any]:
        return DataLoader(
            examples, self.batch_size, shuffle=shuffle, num_workers=self.num_workers, collate_fn=self.collator()
        )


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
