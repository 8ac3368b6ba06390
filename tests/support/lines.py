"""Which lines of the package each test runs. As a module it finds the lines of CUDA that `cuda-core.txt` misses."""

import functools
import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import coverage
import torch

_ROOT = Path(__file__).parents[2]


@functools.cache
def _recorder(folder):
    return coverage.Coverage(f"{folder}/lines", True, include=f"{_ROOT}/lightning_memopt/*", config_file=False)


@contextmanager
def recording_lines():
    if not (folder := os.environ.get("MEMOPT_TEST_LINES")):
        yield
        return
    recorder = _recorder(folder)
    with torch.autograd.set_multithreading_enabled(False), recorder.collect():  # it cannot trace autograd's threads
        recorder.switch_context(os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0])
        yield
    recorder.save()  # ranks are killed


def tests_by_line(folder):
    found = defaultdict(set)
    for path in Path(folder).glob("lines.*"):
        (data := coverage.CoverageData(path)).read()
        for file in data.measured_files():
            for line, tests in data.contexts_by_lineno(file).items():
                found[file[file.rindex("lightning_memopt/") :], line].update(tests)
    return found


def in_core(test):
    return test.startswith(_core())


@functools.cache
def _core():
    return tuple(f"tests/{line}" for line in (_ROOT / "tests/cuda-core.txt").read_text().splitlines() if line[0] != "#")


if __name__ == "__main__":
    on_cpu, on_cuda = map(tests_by_line, sys.argv[1:])
    own = {line: tests for line, tests in on_cuda.items() if line not in on_cpu}
    missed = sorted(line for line, tests in own.items() if not any(map(in_core, tests)))
    for file, line in missed:
        print(f"{file}:{line} is reached by {min(own[file, line])}")
    print(f"Of {len(own)} lines that run only on CUDA, the core misses {len(missed)}.")
    sys.exit(bool(missed))
