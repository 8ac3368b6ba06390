"""The tokenizer that `data.tokenizer` names."""

import hashlib
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lightning_memopt import MemOptError
from lightning_memopt.recipes.files import fetching


def load_tokenizer(name: str | None) -> Any:
    """From a Hub name or a folder. Without one the tokens are the bytes of UTF-8; 0 ends a text and 1 pads it."""
    if name is None:
        vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="\x00", pad_token="\x01")
    try:
        with fetching(name):
            tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise MemOptError(f"data.tokenizer={name} could not be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what `transformers` makes of a folder with only a model
        raise MemOptError(f"data.tokenizer={name} has no vocabulary. Name the tokenizer that the model was made for.")
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    """Changes with what the tokenizer does, whatever its name."""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return hashlib.sha256(repr((type(tokenizer).__name__, tokenizer.eos_token_id, rules)).encode()).hexdigest()
