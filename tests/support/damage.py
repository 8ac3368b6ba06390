"""Flips bits in files, and leaves what a kill leaves."""

import subprocess
from pathlib import Path
from unittest import mock

from lightning_memopt.checkpoint.atomic import partial_path


def flip(path, offset, mask=0x40):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ mask]))


def flip_value(path, tensor, pattern="*"):
    """Flips a bit of `tensor` in `path`, or in the first file under that folder to hold it. Returns the file."""
    wanted = tensor.detach().cpu().numpy().tobytes()
    files = [path] if path.is_file() else sorted(file for file in path.rglob(pattern) if file.is_file())
    file = next(file for file in files if wanted in file.read_bytes())
    flip(file, file.read_bytes().index(wanted) + 3)
    return file


def left_by_a_killed_job(path):
    """Returns a partial name for `path`, from a process that has ended."""
    with subprocess.Popen(["sleep", "60"]) as process, mock.patch("os.getpid", lambda: process.pid):
        name = partial_path(Path(path))
        process.kill()
    return name
