import gc
import os
import shutil
import subprocess
import uuid
from collections import defaultdict
from unittest import mock

import pytest

from lightning_memopt.loss import head
from tests.support import s3
from tests.support.device import DEFAULT_CHUNK, DEVICE, require_engine, take_device
from tests.support.lines import in_core, recording_lines
from tests.support.operators import keep_compiled_operators
from tests.support.ranks import RankPool, collect_seldom

_SAME_REFERENCE = ("backends", "stage", "offload", "engine", "recompute")


def pytest_configure():
    take_device()
    collect_seldom()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test on several ranks, `make test` runs each value of each parameter, and not all their combinations."""
    uncovered = defaultdict(list)
    for item in items:
        if has_ranks := "ranks" in item.fixturenames:
            item.add_marker(pytest.mark.ranks)
        if in_core(item.nodeid):
            item.add_marker(pytest.mark.cuda_core)
        if kept := item.get_closest_marker("exhaustive_but"):
            if item.callspec.id not in kept.args:
                item.add_marker(pytest.mark.exhaustive)
        elif has_ranks and hasattr(item, "callspec") and not item.get_closest_marker("exhaustive"):
            uncovered[item.function].append(item)
    for cases in uncovered.values():
        values = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in cases}
        while values and values[best := max(reversed(values), key=lambda item: len(values[item]))]:
            covered = values.pop(best)
            values = {item: own - covered for item, own in values.items()}
        for item in values:
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    other = {"cpu": "cuda", "cuda": "cpu"}[DEVICE]
    if item.get_closest_marker(other):
        pytest.skip(f"needs MEMOPT_TEST_DEVICE={other}")
    for mark in item.iter_markers("engine"):
        require_engine(*mark.args)
    require_engine(getattr(item, "callspec", None) and item.callspec.params.get("engine"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with recording_lines():
        return (yield)


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def _s3_server():
    with s3.serving() as variables:
        yield variables


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """The URL of an empty S3 bucket."""
    for variable, value in _s3_server.items():
        monkeypatch.setenv(variable, value)
    s3.make_bucket(_s3_server["AWS_ENDPOINT_URL"], name := f"memopt-{uuid.uuid4().hex[:8]}")
    return f"s3://{name}"


@pytest.fixture(params=["s3", "memory"])
def place(request):
    """The URL of an empty folder: in an object store, or in a file system that writes in place."""
    return request.getfixturevalue("bucket") if request.param == "s3" else f"memory://{uuid.uuid4().hex[:8]}"


@pytest.fixture
def memory():
    """The URL of an empty folder in fsspec's memory, which is quicker than a bucket and is this process's alone."""
    return f"memory://{uuid.uuid4().hex[:8]}"


@pytest.fixture
def nodes():
    """Two network namespaces, joined by a cable and to nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and `ip`, from iproute2")
    names = [f"memopt-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps += [f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"]
    for node, name in enumerate(names):
        steps += [f"-n {name} address add 192.0.2.{node + 1}/24 dev cable"]
        steps += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
    try:
        for step in steps:
            if (result := subprocess.run(["ip", *step.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"`ip {step}` is not allowed here: {result.stderr}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def default_chunks(monkeypatch):
    monkeypatch.setattr(head, "_ACCELERATOR_CHUNK", DEFAULT_CHUNK)


@pytest.fixture
def on_deepspeed(monkeypatch):
    monkeypatch.setenv("MEMOPT_TEST_BACKEND", "deepspeed")


@pytest.fixture(params=["deepspeed", "torch"])
def backends(request, monkeypatch):
    """Runs a test on each ZeRO backend. Its cases share the runs of plain Lightning that they compare with."""
    others = {name: value for name, value in request.node.callspec.params.items() if name not in _SAME_REFERENCE}
    monkeypatch.setenv("MEMOPT_TEST_BACKEND", request.param)
    monkeypatch.setenv("MEMOPT_TEST_REFERENCE", f"{request.node.nodeid.partition('[')[0]} {others}")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _graph_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    keep_compiled_operators()
    os.environ.pop("ORTMODULE_MEMORY_OPT_LEVEL", None)


@pytest.fixture(scope="session", autouse=True)
def _deepspeed_on_the_tests_device(_graph_cache):
    """It serves the kind of device that it is imported for, and a few tests train on a CPU in any case."""
    if DEVICE == "cuda":
        with mock.patch.dict(os.environ, DS_ACCELERATOR=DEVICE):
            import deepspeed  # noqa: F401


@pytest.fixture(autouse=True)
def _with_cheap_garbage_collection():
    """DeepSpeed and the tuners collect many times in a run, and would search all imported modules each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_temporary_folder_with_own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # `seed_everything` leaves its seed there
        yield
