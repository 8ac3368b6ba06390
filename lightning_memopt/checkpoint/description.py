"""Says what a file or a folder holds, for the error about one that is not understood."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.checksums import Checksums
from lightning_memopt.checkpoint.files import UnexpectedLayout, inside, interpreting, read_json
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError, listed

_SHOWN, _OPENED = 20, 3


@contextmanager
def describing(path: Path) -> Iterator[None]:
    """As `interpreting`. To its error, also about a file within `path`, it adds the keys that are there."""
    try:
        with interpreting(path):
            yield
    except UnexpectedLayout as error:
        if error.path and (sentence := of(error.path)):
            error.args, error.path = (f"{error} {sentence}",), None
        raise


def of(path: Path) -> str:
    """Returns a sentence, or nothing if a file cannot be decoded."""
    if not path.is_dir():
        return f"It has {contents}." if (contents := _contents(path.parent, path.name)) else ""
    names = sorted(file.name for file in path.iterdir())
    opened = {name: contents for name in names[:_OPENED] if (contents := _contents(path, name))}
    shown = (f"{name} (with {opened[name]})" if name in opened else name for name in names)
    return f"It holds {listed(shown, _SHOWN) or 'no files'}."


def of_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"the keys {listed((str(key)[:100] for key in value), _SHOWN)}" if value else "no keys"
    if isinstance(value, StoredTensor):
        return f"one tensor of shape {list(value.shape)}, with no name"
    return f"a pickled {value.name}" if isinstance(value, StandIn) else f"a {type(value).__name__}"


def _contents(folder: Path, name: str) -> str | None:
    with suppress(CheckpointError, OSError), Checksums().collecting():
        path = inside(folder, name)
        if path.is_file():
            return of_value(read_json(path) if path.suffix == ".json" else torch_reader.load(path))
    return None
