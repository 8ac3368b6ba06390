"""Text as sequences of tokens, all of one length."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import datasets
import torch

from lightning_memopt import MemOptError
from lightning_memopt.recipes import tables
from lightning_memopt.recipes.data import PreparedData, require_positive
from lightning_memopt.recipes.files import decoded, suffix_of
from lightning_memopt.recipes.tokenizer import batched, fingerprint, load_tokenizer

_PIECE = 1 << 14  # characters that are tokenized as one text
_LAST_GAP = re.compile(r".*\w(?= \w)|.*\S(?=\s)", re.DOTALL)


class TextData(PreparedData):
    """Without a `path` the text is Python's language reference; without a `tokenizer` the tokens are bytes.

    Each text file, and each row of a table, is a document. They are joined with the end-of-text token.
    """

    suffixes = frozenset({".txt", ".text", ".md", ".rst", *tables.FORMATS})

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        sequence_length: int = 128,
        batch_size: int = 2,
        *,
        column: str = "text",
        format: Literal["text", "jsonl", "csv", "parquet"] | None = None,
        validation_path: str | None = None,
        validation_share: float = 0.05,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(path, validation_path, validation_share, batch_size, cache_dir)
        require_positive(sequence_length=sequence_length)
        self.sequence_length, self.column, self.format, self._tokenizer_name = (
            sequence_length,
            column,
            format,
            tokenizer,
        )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_name)

    def example_batch(self) -> torch.Tensor:
        return torch.zeros(self.batch_size, self.sequence_length, dtype=torch.int64)

    def collator(self) -> Callable[[list[dict[str, Any]]], torch.Tensor]:
        return _stacked

    def load(self, path: str | None) -> datasets.Dataset:
        files = self.files(path)
        sample = "\n\n".join(topics.values()) if path is None else ""
        length, needed = self.sequence_length, 1 if self.validation_path else 2

        def sequences() -> Iterator[dict[str, Any]]:
            documents = self._documents(files) if files else [[sample]]
            count, rest = 0, []
            for tokens in _tokenized(documents, self.tokenizer):
                rest += tokens
                whole = len(rest) // length
                yield from ({"tokens": rest[index * length : (index + 1) * length]} for index in range(whole))
                count, rest = count + whole, rest[whole * length :]
            if count < needed:
                raise MemOptError(
                    f"{path} has {count * length + len(rest)} tokens, and training and validation need {length} each. "
                    "Use more text, or lower `data.sequence_length`."
                )

        features = {"tokens": datasets.List(datasets.Value("int32"), length)}
        key = (sample, fingerprint(self.tokenizer), length, self.column, self.format)
        return self.cached(sequences, features, files, *key)

    def _documents(self, files: list[Path]) -> Iterator[Iterable[str]]:
        for file in files:
            format = self.format or tables.FORMATS.get(suffix_of(file), "text")
            yield from [decoded(file, _PIECE)] if format == "text" else tables.read_rows(file, format, [self.column])


def _stacked(examples: list[dict[str, Any]]) -> torch.Tensor:
    return torch.tensor([example["tokens"] for example in examples])


def _tokenized(documents: Iterable[Iterable[str]], tokenizer: Any) -> Iterator[list[int]]:
    """The tokens that each whole document would give, a few at a time. A document comes as pieces of its text."""
    before, after = _special_tokens(tokenizer)
    end = [] if tokenizer.eos_token_id in (None, *after) else [tokenizer.eos_token_id]

    def pieces() -> Iterator[tuple[list[int], str]]:
        opening = before
        for document in documents:
            for index, text in enumerate(_cut_between_words(document)):
                yield [] if index else opening, text
                opening = after + end + before

    for batch in batched(pieces(), lambda piece: len(piece[1])):
        encoded = tokenizer([text for _, text in batch], add_special_tokens=False, verbose=False)["input_ids"]
        yield from (special + tokens for (special, _), tokens in zip(batch, encoded, strict=True))
    yield after


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that it puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    tokens, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    start = is_special.index(0)
    return tokens[:start], tokens[start + is_special.count(0) :]


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """No token spans the space between two words, so a cut there changes none. Failing that, any white space."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > _PIECE:
            gap = _LAST_GAP.match(text, start, start + _PIECE)
            yield text[start : (start := gap.end() if gap else start + _PIECE)]
        text = text[start:]
    if text:
        yield text


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any line ending."""
    return "".join(decoded(path))
