import glob
import os
from pathlib import Path

import pytest

from lightning_memopt import MemOptError
from lightning_memopt.inputs import fingerprints
from lightning_memopt.inputs.listing import files_at
from tests.recipes.test_files import write


def listed(location):
    return list(map(str, files_at(location)))


@pytest.mark.parametrize("location", ["data", "data/**/*.txt", "data/**"])
def test_each_file_is_listed_once_and_by_its_own_name(location):
    for name in ("data/b/1.txt", "data/c.txt", "elsewhere/2.txt", "beside.txt"):
        write(name, "the same")
    links = {"a": "b", "a.txt": "c.txt", "b/up": "..", "b/here": ".", "b/top": "../..", "e": "../elsewhere", "f": "e"}
    for name, target in links.items():
        Path("data", name).symlink_to(target)
    os.link("data/c.txt", "data/d.txt")
    assert listed(location) == ["data/b/1.txt", "data/c.txt", "data/e/2.txt"]


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/b/*", "a/**/[12].txt", "**/c/**/*.txt", "a/?/1.txt", "**"])
def test_a_pattern_matches_what_glob_does(pattern):
    for name in ("1.txt", "a/1.txt", "a/.2.txt", "a/b/1.txt", "a/b/README", "a/b/c/2.txt", "a/.d/1.txt", "b/3.md"):
        write(name, name)
    assert listed(pattern) == sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def test_a_fingerprint_is_remembered_until_the_file_is_touched(monkeypatch):
    files, read, usual = [Path(write("a", "one")), Path(write("b", "two"))], [], fingerprints.sha256_of
    monkeypatch.setattr(fingerprints, "sha256_of", lambda file: read.append(file.name) or usual(file))
    first = fingerprints.fingerprints(files, Path("cache"))
    assert first[0] == "7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed"  # by sha256sum
    monkeypatch.setattr(fingerprints, "_COARSEST_CLOCK", 0)  # until now they were too new to be remembered
    assert [fingerprints.fingerprints(files, Path("cache")) for _ in range(2)] == [first] * 2
    status = Path("b").stat()
    write("b", "one")
    os.utime("b", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints.fingerprints(files, Path("cache")) == [first[0]] * 2
    assert "".join(read) == "ababb"


def test_a_pipe_is_refused_and_not_waited_for():
    os.mkfifo("pipe")
    with pytest.raises(MemOptError, match="pipe is not a regular file"):
        fingerprints.fingerprints([Path("pipe")], Path("cache"))
