"""The files in a folder that `from_pretrained` reads, as opposed to the user's others."""

import json
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from lightning_memopt.checkpoint.paths import local_path

MANIFEST = ".exported"  # a JSON list of what the latest export wrote

MODEL = re.compile(
    r"(generation_)?config\.json|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter/([^/]+/)?)?adapter_(config\.json|model\.(safetensors|bin))|adapter/README\.md"
)
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# These are read only where a tokenizer's other files ask for them.
VOCABULARY = re.compile(
    r"(vocab|target_vocab|tekken|normalizer)\.json|(vocab|merges)\.txt|bpe\.codes"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model|(source|target)\.spm"
)
PROCESSOR = re.compile(r"(processor|(video_)?preprocessor)_config\.json")
PARTS = (MODEL, TOKENIZER, PROCESSOR)
# `from_pretrained` starts from one of these.
ENTRY = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?|adapter_model\.(safetensors|bin)")

_PLACES = ("*", "adapter/*", "adapter/*/*", "additional_chat_templates/*")


def names_in(folder: Path, *parts: re.Pattern[str]) -> set[str]:
    """Returns the names of these parts' files, relative to `folder`. It may be in a bucket."""
    found = {"/".join(path.parts[len(folder.parts) :]) for place in _PLACES for path in folder.glob(place)}
    names = {name for name in found if any(part.fullmatch(name) for part in parts)}
    for index in [name for name in names if name.endswith(".index.json")]:
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # it names no shards
            names |= found.intersection(json.loads((folder / index).read_bytes())["weight_map"].values())
    return names


def of_saved_model(folder: Path) -> set[str]:
    """Returns the names of all that belongs to the export or the model in `folder`, if there is one."""
    model = names_in(folder, MODEL)
    model = model if any(map(ENTRY.fullmatch, model)) else set()
    with suppress(FileNotFoundError, ValueError, TypeError):
        listed = json.loads((folder / MANIFEST).read_bytes())
        return model | {name for name in listed if _stays_inside(PurePosixPath(name))}
    others = names_in(folder, TOKENIZER, PROCESSOR) if model else set()
    return model | others | (names_in(folder, VOCABULARY) if "tokenizer_config.json" in others else set())


def _stays_inside(name: PurePosixPath) -> bool:
    return bool(name.parts) and not name.is_absolute() and ".." not in name.parts


def local_files(name: str | None, *parts: re.Pattern[str]) -> list[Path]:
    """Returns none for a name on the Hub. An adapter that was exported beside its model is no part of that."""
    if not name:
        return []
    folder = local_path(name)
    return [folder / each for each in sorted(names_in(folder, *parts)) if not each.startswith("adapter/")]
