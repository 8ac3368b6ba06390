"""Names that `from_pretrained` takes: a folder, or else a repository on the Hugging Face Hub."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub.errors import HFValidationError, StrictDataclassError
from huggingface_hub.utils import validate_repo_id

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.errors import first_line
from lightning_memopt.waiting import waiting

FAILURES = (OSError, ValueError, StrictDataclassError)
_OFFLINE = "The tiny recipes need no download."


@contextmanager
def loading(key: str, name: str) -> Iterator[str]:
    """Surrounds `from_pretrained` for the setting `key`, and yields what to give it."""
    if "${oc.env:" in name:
        raise MemOptError(
            f"{key} was saved as {name}. Give its value, as in `load_from_checkpoint(..., pretrained=...)`."
        )
    folder = local_path(name)
    if folder.is_file():
        raise MemOptError(f"{key}={name} is a file, not a folder. Give the folder that has the model's files.")
    if not folder.is_dir() and not _is_hub_name(name):
        raise MemOptError(f"{key}={name}: that folder does not exist.{_similar_to(folder)}")
    try:
        # The Hub's own progress bars are off, and it waits for others' downloads too.
        with nullcontext() if folder.is_dir() else waiting(f"{name} from the Hugging Face Hub, or its cache"):
            yield str(folder) if folder.is_dir() else name
    except FAILURES as error:
        if folder.is_dir() and key == "model.pretrained" and not (folder / "config.json").exists():
            cause = "the folder has no config.json, so `save_pretrained` has not written a model there."
        elif folder.is_dir() or not isinstance(error, OSError):
            cause = cause_of(error)
        elif (similar := _similar_to(folder)) or (len(folder.parts) > 1 and folder.parent.is_dir()):
            cause = f"that folder does not exist.{similar}"
        else:
            cause = f"there is no such folder, nor did the Hub give it. {first_line(error)} {_OFFLINE}"
        raise MemOptError(f"{key}={name} could not be loaded: {cause}") from error


def cause_of(error: Exception) -> str:
    return str(error).partition("\nModel type should be")[0]  # which a list of all of them follows


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _similar_to(folder: Path) -> str:
    """Returns a sentence to append, or nothing."""
    wrong = next(path for path in reversed([folder, *folder.parents]) if not path.is_dir())
    near = difflib.get_close_matches(wrong.name, [each.name for each in wrong.parent.glob("*/")], 1, 0.75)
    return "".join(f" Did you mean {wrong.parent / name / folder.relative_to(wrong)}?" for name in near)
