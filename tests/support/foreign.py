"""Checkpoints of other trainers. They depend only on those trainers' pinned releases, so they are stored.

`MEMOPT_TEST_FOREIGN=write` has the trainers write them anew for each test, and `store` also replaces the stored ones.
"""

import hashlib
import io
import os
import tarfile
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import torch

from tests.support.ranks import RankPool

FOLDER = Path(__file__).parents[1] / "fixtures/foreign"
_RESULT = "result.pt"


def written_by(writer, *args, **kwargs):
    """Leaves here the files of `writer(ranks, *args, **kwargs)`, and returns its result."""
    digest = hashlib.sha256(repr((args, kwargs)).encode()).hexdigest()[:8]
    stored, mode = FOLDER / f"{writer.__name__}-{digest}.tar.xz", os.environ.get("MEMOPT_TEST_FOREIGN")
    data = _packed(writer, args, kwargs) if mode else stored.read_bytes()
    if mode == "store":
        stored.write_bytes(data)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extractall(members=[each for each in archive if each.name != _RESULT], filter="data")
        return torch.load(archive.extractfile(_RESULT))


def _packed(writer, args, kwargs):
    """megatron-core and DeepSpeed's pipeline change a process for good, so these ranks serve nothing else."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), closing(RankPool()) as ranks:
        torch.save(writer(ranks, *args, **kwargs), _RESULT)
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:xz") as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.suffix != ".py":  # DeepSpeed adds a copy of its converter
                    archive.add(path)
    return data.getvalue()
