"""Pairs of a source text and its target, from two columns of a table."""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes import tables
from lightning_memopt.recipes.data import PreparedData, require_positive
from lightning_memopt.recipes.tokenizer import batched, enough_for, fingerprint, load_tokenizer

IGNORED = -100  # the label of padding


class PairData(PreparedData):
    """Without a `path` the task is to restore the capitals and punctuation of Python's language reference."""

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        *,
        source_column: str = "source",
        target_column: str = "target",
        source_length: int = 512,
        target_length: int = 128,
        batch_size: int = 2,
        format: Literal["jsonl", "csv", "parquet"] | None = None,
        validation_path: str | None = None,
        validation_share: float = 0.05,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(path, validation_path, validation_share, batch_size, cache_dir)
        require_positive(source_length=source_length, target_length=target_length)
        self.columns, self.lengths = (source_column, target_column), (source_length, target_length)
        self.format, self._tokenizer_name = format, tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_name)

    def example_batch(self) -> dict[str, torch.Tensor]:
        source, target = ([0] * length for length in self.lengths)
        # A batch with padding needs an attention mask, and so more room.
        shorter = [{"source": source[1:], "target": target}] * (self.batch_size - 1)
        return _padded([{"source": source, "target": target}, *shorter])

    def collator(self) -> Callable[[list[dict[str, Any]]], dict[str, torch.Tensor]]:
        return _padded

    def load(self, path: str | None) -> datasets.Dataset:
        files = self.files(path)
        sample = [] if files else sample_pairs()

        def examples() -> Iterator[dict[str, Any]]:
            pairs, cut = chain(sample, chain.from_iterable(map(self._pairs, files))), 0
            for batch in batched(map(self._shortened, pairs), lambda pair: sum(map(len, pair))):
                sources = self.tokenizer([source for source, _ in batch], verbose=False)["input_ids"]
                targets = self.tokenizer(text_target=[target for _, target in batch], verbose=False)["input_ids"]
                for pair in zip(sources, targets, strict=True):
                    source, target = map(self._fitted, pair, self.lengths)
                    cut += len(source) < len(pair[0]) or len(target) < len(pair[1])
                    yield {"source": source, "target": target}
            if cut:
                message = f"{cut} pairs of {path} were cut to `data.source_length` or `data.target_length`."
                warnings.warn(message, MemOptWarning, stacklevel=1)

        features = dict.fromkeys(("source", "target"), datasets.List(datasets.Value("int32")))
        key = (sample, fingerprint(self.tokenizer), self.columns, self.lengths, self.format)
        return self.cached(examples, features, files, *key)

    def _pairs(self, file: Path) -> Iterator[list[str]]:
        return tables.read_rows(file, self.format or tables.format_of(file), self.columns)

    def _shortened(self, pair: list[str]) -> list[str]:
        return [enough_for(length, text, self.tokenizer) for length, text in zip(self.lengths, pair, strict=True)]

    def _fitted(self, tokens: list[int], length: int) -> list[int]:
        """With the end-of-text token, from which the model learns to stop."""
        end = self.tokenizer.eos_token_id
        return (
            tokens[:length] if end is None else [*(tokens[:-1] if tokens[-1:] == [end] else tokens)[: length - 1], end]
        )


def _padded(examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    sources, targets = ([torch.tensor(example[side]) for example in examples] for side in ("source", "target"))
    return {
        "input_ids": pad_sequence(sources, batch_first=True),  # with any token, since the mask hides it
        "attention_mask": pad_sequence(list(map(torch.ones_like, sources)), batch_first=True),
        "labels": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
    }


def sample_pairs() -> list[list[str]]:
    sentences = re.findall(r"[A-Z][a-z ,]{20,60}\.", " ".join(" ".join(topics.values()).split()))
    return [[re.sub("[,.]", "", sentence.lower()), sentence] for sentence in dict.fromkeys(sentences)]
