"""Runs each check in processes of its own, so that a crash or a hang ends only that check."""

import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from lightning_memopt._compat.scoped import environment
from lightning_memopt.device import device_of
from lightning_memopt.errors import first_line
from lightning_memopt.selfcheck.catalog import Check

_SECONDS_FOR_ONE = 300.0
_SECONDS_TO_EXIT = 1.0
_LOG_LENGTH = 6000
_MOST_AT_ONCE = 8
_BYTES_FOR_ONE = 3 << 29  # of the device
# A process that is forked from a server with these imported starts in milliseconds.
_PRELOADED = ["lightning_memopt.selfcheck.checks", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo"]

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    summary: str
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""  # the end of what a check printed, if it failed


class Runner:
    def __init__(self, device: str, deadline: float) -> None:
        """Sets the `deadline`, a time of `time.monotonic`. A check that has not ended by then is skipped."""
        self._device, self._deadline = device, deadline
        self._context = process_context(device, _PRELOADED)
        free = device_of(device).free()
        self._processes = min(torch.get_num_threads(), free // _BYTES_FOR_ONE, _MOST_AT_ONCE)

    def run(self, checks: Sequence[Check]) -> Iterator[Result]:
        """Runs the checks, and yields their results in order."""
        for (is_measured, ranks), alike in groupby(checks, lambda check: (check.is_measured, check.ranks)):
            with ThreadPoolExecutor(1 if is_measured else max(self._processes // ranks, 1)) as pool:
                try:
                    yield from pool.map(self._run_one, alike)
                except BaseException:  # such as Ctrl-C, which does not reach their process groups
                    self._deadline = 0
                    raise

    def _run_one(self, check: Check) -> Result:
        began = time.monotonic()
        if check.obstacle or began > self._deadline:
            return Result(check.name, "skipped", check.obstacle or "no time was left; --only runs it by itself")
        # Not under /tmp, which can be memory: a check offloads to it.
        with tempfile.TemporaryDirectory(prefix=".memopt-check-", dir=Path.cwd(), ignore_cleanup_errors=True) as folder:
            port, ranks = free_port(), {}
            Path(folder, "log").touch()
            try:
                for rank in range(check.ranks):
                    ours, theirs = self._context.Pipe()
                    process = self._context.Process(
                        target=_serve, args=(check, self._device, rank, port, folder, theirs)
                    )
                    process.start()
                    theirs.close()
                    ranks[ours] = process
                status, summary, figures = self._outcome(ranks, began)
            finally:
                for connection in ranks:
                    connection.close()
                for process in ranks.values():
                    _end(process)
            log = Path(folder, "log").read_text(errors="replace")[-_LOG_LENGTH:] if status == "failed" else ""
        return Result(check.name, status, summary, round(time.monotonic() - began, 1), figures, log)

    def _outcome(self, ranks: dict[Any, Any], began: float) -> tuple[Status, str, dict[str, Any]]:
        """Returns the first failure of any rank, or else the outcome of rank 0."""
        outcomes: dict[Any, Any] = {}
        while pending := [connection for connection in ranks if connection not in outcomes]:
            if time.monotonic() > began + _SECONDS_FOR_ONE:
                return "failed", f"it did not end in {_SECONDS_FOR_ONE:.0f} s", {}
            if time.monotonic() > self._deadline:
                return "skipped", "time ran out; --only runs it by itself", {}
            connection: Any
            for connection in wait(pending, timeout=0.2):
                try:
                    outcomes[connection] = connection.recv()
                except EOFError:
                    ranks[connection].join()
                    code = ranks[connection].exitcode
                    return "failed", f"its process died ({signal.strsignal(-code) if code < 0 else code})", {}
                if outcomes[connection][0] == "failed":
                    return outcomes[connection]
        return outcomes[next(iter(ranks))]


def _serve(check: Check, device: str, rank: int, port: int, folder: str, connection: Connection) -> None:
    os.setpgrp()  # so that its compilers can be ended with it
    os.chdir(folder)
    with Path("log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    # A build that is ended leaves a lock, on which the user's next one would wait for good.
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", folder)
    try:
        from lightning_memopt.selfcheck import checks

        if not check.is_measured:
            torch.set_num_threads(1)
        device_of(torch.device(device, rank)).make_current()
        if check.ranks > 1:
            os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            dist.init_process_group(dist.get_default_backend_for_device(device), rank=rank, world_size=check.ranks)
        connection.send(("passed", *getattr(checks, check.function)(device, **check.arguments)))
    except Exception as error:
        traceback.print_exc()
        connection.send(("failed", f"{type(error).__name__}: {first_line(error)}", {}))
    with suppress(EOFError):
        connection.recv()  # until the runner has heard from all: another rank may still need this one


def process_context(device: str, preloaded: list[str]) -> Any:
    """Returns a context that forks from a server with these modules, or spawns if one of them has started the GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preloaded)
    with environment(PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # or merely asking for a GPU would start it
        (probe := context.Process(target=_try_device, args=(device,))).start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else context


def _try_device(device: str) -> None:
    try:
        torch.empty(1, device=device)
    except RuntimeError:
        os._exit(1)


def _end(process: Any) -> None:
    process.join(_SECONDS_TO_EXIT)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
