"""What the DataModules share: examples are prepared once, cached as Arrow files and memory-mapped."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import lightning as L
import platformdirs
from torch.utils.data import DataLoader

from lightning_memopt import MemOptError
from lightning_memopt.recipes.files import identity
from lightning_memopt.recipes.ranks import together
from lightning_memopt.waiting import waiting

_CACHE_VERSION = 1  # raise it when the same files and settings come to give other examples


def require_positive(**settings: int) -> None:
    for name, value in settings.items():
        if value < 1:
            raise MemOptError(f"data.{name}={value} must be at least 1.")


class PreparedData(L.LightningDataModule):
    """A subclass says how files become examples, and examples a batch. Its constructor reads nothing."""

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
        self.cache_dir = Path(cache_dir or platformdirs.user_cache_path("lightning-memopt") / "data").expanduser()
        self._failure: MemOptError | None = None

    def load(self, path: str | None) -> datasets.Dataset:
        """The examples at `path`, by way of `cached`. `None` stands for a built-in sample."""
        raise NotImplementedError

    def collator(self) -> Callable[[list[dict[str, Any]]], Any]:
        raise NotImplementedError

    def example_batch(self) -> Any:
        """A batch of the largest shapes that the loaders can yield. No data is read."""
        raise NotImplementedError

    def cached(
        self, examples: Callable[[], Iterator[dict[str, Any]]], features: dict[str, Any], files: list[Path], *key: Any
    ) -> datasets.Dataset:
        """Runs `examples`, unless that was done for the same files and `key`. Other processes wait for a file lock."""
        digest = hashlib.sha256(repr((_CACHE_VERSION, type(self).__name__, key)).encode())
        for file in files:
            digest.update(repr(identity(file)).encode())
        with ExitStack() as stack:
            stack.enter_context(waiting(f"this job or another to prepare the examples in {self.cache_dir}"))
            if datasets.is_progress_bar_enabled():
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
            try:
                return datasets.Dataset.from_generator(
                    examples, datasets.Features(features), str(self.cache_dir), fingerprint=digest.hexdigest()[:32]
                )
            except (datasets.exceptions.DatasetGenerationError, OSError) as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                if isinstance(cause, OSError):
                    raise MemOptError(f"data.cache_dir={self.cache_dir} cannot be written: {cause}") from error
                raise cause or error from None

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
        sizes = together(self._sizes)
        if others := [rank for rank, size in enumerate(sizes) if size != sizes[0]]:
            raise MemOptError(
                f"{self.path} is not the same on every node: rank 0 has {sum(sizes[0])} examples, and rank "
                f"{others[0]} has {sum(sizes[others[0]])}. Each node needs a copy of all the data."
            )

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._splits[0], shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self._splits[1], shuffle=False) if len(self._splits[1]) else []

    def _loader(self, examples: Any, *, shuffle: bool) -> DataLoader[Any]:
        return DataLoader(
            examples, self.batch_size, shuffle=shuffle, num_workers=self.num_workers, collate_fn=self.collator()
        )
