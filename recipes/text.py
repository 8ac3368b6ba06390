"""A text file as sequences of tokens."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_memopt import MemOptError

_VALIDATION_SHARE = 0.05


class TextData(L.LightningDataModule):
    """Without a `path` the text is Python's language reference; without a `tokenizer` the tokens are bytes."""

    def __init__(
        self, path: str | None = None, tokenizer: str | None = None, sequence_length: int = 128, batch_size: int = 2
    ) -> None:
        super().__init__()
        text = "\n\n".join(topics.values()) if path is None else read_text(Path(path).expanduser())
        if tokenizer is None:
            tokens = list(text.encode())
        else:
            tokens = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"]
        count = len(tokens) // sequence_length
        if count < 2:
            raise MemOptError(
                f"{path} has {len(tokens)} tokens, and training and validation need {sequence_length} each. "
                "Use more text, or lower `data.sequence_length`."
            )
        sequences = list(torch.tensor(tokens[: count * sequence_length]).view(count, sequence_length))
        held_out = max(1, round(count * _VALIDATION_SHARE))
        self._train, self._validation = sequences[:-held_out], sequences[-held_out:]
        self._batch_size = batch_size

    def train_dataloader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self._train, self._batch_size, shuffle=True)  # type: ignore[arg-type]

    def val_dataloader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self._validation, self._batch_size)  # type: ignore[arg-type]


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any line ending."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise MemOptError(f"data.path={path} cannot be read: {error.strerror}.") from error
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise MemOptError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise MemOptError(f"{path} has NUL characters: it is binary, or UTF-16 without a mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
