"""Runs a function on real gloo or NCCL processes, which tests share because starting one takes seconds."""

import functools
import gc
import os
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from lightning_memopt.parallel import ranks
from lightning_memopt.selfcheck.processes import free_port, process_context
from tests.support.device import BACKEND, DEVICE, take_device
from tests.support.lines import recording_lines

_PRELOADED = ["lightning_memopt", "transformers.modeling_utils", "torch._dynamo", "tests.support.training"]
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
_PRELOADED += ["torch.distributed.fsdp", "torch.distributed.checkpoint", "lightning_memopt.engine.onnx_backend"]
_PRELOADED += ["deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer"] * (DEVICE == "cpu")  # it would start the GPU


@functools.cache
def _context():
    return process_context(DEVICE, _PRELOADED)


class RankPool:
    def __init__(self):
        self._context = _context()
        self._workers = []

    def run(self, size, function, *args, timeout=300, dying=(), **kwargs):
        """Returns each rank's result. A rank that raises, hangs, or dies without being `dying` fails the test."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        job = (size, free_port(), os.getcwd(), dict(os.environ), function, args, kwargs)  # noqa: PTH109
        pending = {connection: rank for rank, (_, connection) in enumerate(self._workers[:size])}
        for connection, rank in pending.items():
            connection.send_bytes(cloudpickle.dumps((rank, *job)))
        results, deadline = [None] * size, time.monotonic() + timeout
        while pending:
            ready = wait(list(pending), deadline - time.monotonic())
            if not ready:
                self._fail(f"ranks {sorted(pending.values())} hung")
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    succeeded, results[rank] = cloudpickle.loads(connection.recv_bytes())
                except EOFError:
                    if rank in dying:
                        continue
                    self._fail(f"rank {rank} died")
                if not succeeded:
                    self._fail(f"rank {rank} raised:\n{results[rank]}")
        if dying:
            self.close()
        return results

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _fail(self, message):
        self.close()
        pytest.fail(message, pytrace=False)


def with_device_backend():
    """On a CPU, gloo under a longer name stands in for NCCL: the package then keeps a host group beside it."""
    if BACKEND == "gloo":
        rank, size = dist.get_rank(), dist.get_world_size()
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.barrier()  # a peer may still be connecting
        dist.destroy_process_group()
        dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=size)


def collect_seldom():
    """Tracing makes millions of small objects. A test that needs garbage to be gone collects it."""
    gc.set_threshold(50_000)


def _serve(connection):
    ranks._SECONDS_TO_FAIL_TOGETHER, ranks._SECONDS_BETWEEN_CHECKS = 1.5, 0.2  # tests of failures sit through these
    collect_seldom()
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # gloo's reader spins for a whole time slice if it preempts the thread with its lock
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    while True:
        gc.collect()
        gc.freeze()  # DeepSpeed collects garbage many times in each set-up
        rank, size, port, folder, environment, function, args, kwargs = cloudpickle.loads(connection.recv_bytes())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment, LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            take_device(rank, size)
            dist.init_process_group(BACKEND, rank=rank, world_size=size, timeout=timedelta(seconds=120))
            with recording_lines():
                reply = cloudpickle.dumps((True, function(*args, **kwargs)))
            if dist.is_initialized():
                dist.barrier()
                dist.destroy_process_group()
        except BaseException as error:
            frames = [frame for frame in traceback.format_exception(error) if "/lightning/pytorch/" not in frame]
            reply = cloudpickle.dumps((False, "".join(frames[-12:])))
        connection.send_bytes(reply)
