"""The tokenizer that `data.tokenizer` names."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lightning_memopt import MemOptError
from lightning_memopt.recipes import hub

T = TypeVar("T")

_BATCH, _TEXTS = 1 << 18, 256  # characters, and texts, that the tokenizer spreads over its threads
_USUAL, _MOST = 8, 512  # characters for each token
_MARGIN = 64  # tokens before a cut, which may differ from those of the whole text


def load_tokenizer(name: str | None) -> Any:
    """From a Hub name or a folder. Without one the tokens are the bytes of UTF-8; 0 ends a text and 1 pads it."""
    if name is None:
        vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="\x00", pad_token="\x01")
    with hub.loading("data.tokenizer", name) as source:
        tokenizer = AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what `transformers` makes of a folder with only a model
        raise MemOptError(f"data.tokenizer={name} has no vocabulary. Name the tokenizer that the model was made for.")
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    """Changes with what the tokenizer does, whatever its name."""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return hashlib.sha256(repr((type(tokenizer).__name__, tokenizer.eos_token_id, rules)).encode()).hexdigest()


def enough_for(count: int, text: str, tokenizer: Any) -> str:
    """Returns a start of `text` that gives its first `count` tokens. Tokenizing takes 200 bytes a character."""
    count += _MARGIN
    size = _USUAL * count
    while size < min(len(text), _MOST * count):
        if len(tokenizer.encode(text[:size], verbose=False)) > count:
            break
        size *= 2
    return text[:size]


def batched(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + characters(item)) > _BATCH or len(batch) == _TEXTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
