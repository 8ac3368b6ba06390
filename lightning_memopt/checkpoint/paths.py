"""One path class for a disk and for a bucket."""

import os
from pathlib import Path
from typing import Any, cast

from upath import UPath


def as_path(location: Any) -> Path:
    """Returns a `pathlib.Path` for a place on a disk, and for any other URL a `UPath`, which has the same methods."""
    path = UPath(location)
    return Path(os.fspath(path)).expanduser() if isinstance(path, os.PathLike) else cast(Path, path)


def is_local(path: Path) -> bool:
    return isinstance(path, os.PathLike)
