"""What a cluster does otherwise than one machine: its network, its file systems, and ranks that vanish."""

import ctypes
import os
import signal
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_memopt import MemOptError, options
from lightning_memopt.device import HOST
from lightning_memopt.device.host import Host
from lightning_memopt.device.paging import PageWindow, PagingOut
from lightning_memopt.device.state_files import StateFiles
from lightning_memopt.parallel import mesh
from lightning_memopt.parallel.network import gloo_interface
from tests.support.device import DEVICE
from tests.support.models import Stack, attending
from tests.support.ranks import RankPool, with_device_backend
from tests.support.training import fit, fit_like_plain, planned, world, zero

MIB = 1 << 20


# The network


@pytest.mark.parametrize(("chosen", "expected"), [(None, "lo"), ("^docker,ib", "lo"), ("l", "lo"), ("lo,lo", "lo,lo")])
def test_gloo_takes_the_interface_that_leads_to_the_first_node_unless_one_is_named(chosen, expected):
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(MASTER_ADDR="127.0.0.1", **{"GLOO_SOCKET_IFNAME": chosen} if chosen else {})
    assert gloo_interface(lambda own: [own]) == expected


@pytest.mark.ranks
def test_nodes_that_know_their_own_names_as_loopback(nodes):
    def check():
        rank, _ = world()
        with_device_backend()
        dist.all_reduce(torch.ones(1, device=DEVICE))  # what has connected stays so, and only gloo has to find its way
        with Path("/run/netns", nodes[rank]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["MASTER_ADDR"] = ["127.0.1.1", "192.0.2.1"][rank]
        run = fit_like_plain(Stack, zero(3))
        return run.notices, run.report.gloo_fallback

    with closing(RankPool()) as pool:
        assert pool.run(2, check) == [([], None)] * 2


@pytest.mark.parametrize("failing", [(0, 1), (1,)])
def test_where_gloo_cannot_connect_the_devices_backend_serves(ranks, failing):
    class Norms(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.losses.append(module.net.head.weight.grad.norm().item())

    def check():
        with_device_backend()
        os.environ["GLOO_SOCKET_IFNAME"] = "gone" if world()[0] in failing else "lo"
        interfaces = psutil.net_if_addrs() | {"gone": []}
        with (
            mock.patch.object(psutil, "net_if_addrs", lambda: interfaces),
            mock.patch.object(mesh, "_TIME_TO_CONNECT", timedelta(seconds=0.5)),
        ):
            run = fit_like_plain(Stack, zero(3, zero_backend="torch", sharded_checkpoints=True), callbacks=[Norms()])
            run.trainer.save_checkpoint("saved.ckpt")
            if DEVICE == "cpu":  # the stand-in for NCCL needs an interface too, for each further group
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            split = fit(attending, planned())
        return run.notices, str(run.report), split.model.losses

    ([notice], report, losses), _ = ranks.run(2, check)
    assert "GLOO_SOCKET_IFNAME" in notice and "could not connect gloo" in notice and "go over NCCL" in report
    assert losses == pytest.approx(fit(attending, "auto").model.losses, rel=1e-5)


def test_gloo_waits_for_a_slow_rank_longer_than_for_its_connection(ranks):
    def check():
        with_device_backend()
        dist.barrier()
        with mock.patch.object(mesh, "_TIME_TO_CONNECT", timedelta(seconds=2)):
            groups = mesh.mesh_of(world()[0], (1, 2, 1), timedelta(seconds=60))
        time.sleep(2.5 * world()[0])
        return groups.fallback, groups.world.sums([1])

    assert ranks.run(2, check) == [(None, [2])] * 2


def test_the_others_end_when_the_first_rank_is_killed(ranks):
    class Dying(L.Callback):
        def on_before_backward(self, trainer, *_):
            if (trainer.global_step, trainer.global_rank) == (1, 0):
                os.kill(os.getpid(), signal.SIGKILL)

    def check():
        with pytest.raises(MemOptError, match="Another rank has died"):
            fit(Stack, zero(0), callbacks=[Dying()])

    ranks.run(2, check, timeout=60, dying=[0])


@pytest.mark.cpu
@pytest.mark.exhaustive_but("in a step")
@pytest.mark.parametrize("place", ["in a step", "before a save"])
def test_the_others_end_when_the_first_rank_is_frozen(ranks, place):
    class Freezing(L.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 1:
                self.first = trainer.strategy.broadcast(os.getpid())
                if trainer.global_rank == 0:
                    os.kill(os.getpid(), signal.SIGSTOP)
                if place == "before a save":
                    trainer.save_checkpoint("saved.ckpt")

    def check():
        dist.group.WORLD.set_timeout(timeout := timedelta(seconds=2))
        try:
            with pytest.raises(MemOptError, match="rank 0, or its node, is frozen"):
                fit(Stack, zero(0, timeout=timeout), callbacks=[freezing := Freezing()])
        finally:
            os.kill(freezing.first, signal.SIGKILL)

    ranks.run(2, check, timeout=60, dying=[0])


def test_a_notice_of_any_rank_is_shown_once(ranks):
    class Noticing(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            notices, rank = trainer.strategy._notices, trainer.global_rank
            time.sleep(0.05 * (rank == 0))
            notices.say("all", "Of all.")
            if rank:
                notices.say("others", "Of the others.")

        def on_train_end(self, trainer, _):
            if trainer.global_rank == 2:
                trainer.strategy._notices.say("late", "After the last step.")

    first, *others = ranks.run(3, lambda: fit(Stack, zero(0), callbacks=[Noticing()]).notices)
    shown = sorted(notice.partition(": ")[2] for own in others for notice in own)
    assert (first, shown) == (["Of all."], ["After the last step.", "Of the others."])


# File systems


@pytest.mark.parametrize(
    ("local", "free", "on_a_cpu", "on_a_gpu"),
    [
        (["root", "tmp"], 64 * MIB, ["root"], []),
        (["tmp"], 64 * MIB, ["tmp"], []),
        ([], 64 * MIB, [], []),
        (["tmp"], 0, ["tmp"], ["tmp"]),
        (["broken"], 0, ["broken", "root"], ["broken", "root"]),
        ([], 0, ["root"], ["root"]),
    ],
)
def test_a_model_is_built_on_a_network_only_if_neither_memory_nor_a_disk_has_room(local, free, on_a_cpu, on_a_gpu):
    here, used, at = Path.cwd(), [], StateFiles.at
    mounts = [SimpleNamespace(mountpoint="/", fstype="nfs4")]
    mounts += [SimpleNamespace(mountpoint=str(here / name), fstype="xfs") for name in local]
    Path("broken").touch()
    with (
        mock.patch.object(psutil, "disk_partitions", lambda all: mounts),
        mock.patch.object(tempfile, "tempdir", str(here / ("broken" if "broken" in local else "tmp"))),
        mock.patch.object(Host, "free", lambda self: free),
        mock.patch.object(options, "_BUILT_IN_MEMORY", 0),
        mock.patch.object(StateFiles, "at", lambda folder: used.append(folder.name) or at(folder)),
        zero(3)._options.building(torch.device(DEVICE), 2, here / "root", None).spilling(),
    ):
        Stack(width=64)
    assert used == {"cpu": on_a_cpu, "cuda": on_a_gpu}[DEVICE]


@pytest.mark.cpu
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("reader", ["checkpoint", "pretrained"])
def test_someone_elses_mapped_file_does_not_stay_resident_and_what_is_written_to_it_stays(reader):
    for name in ("read", "written"):
        torch.save([torch.full((MIB,), float(index)) for index in range(24)], name)

    def load():
        read, written = (torch.load(name, mmap=True) for name in ("read", "written"))
        written[3][5] = -1
        target, window = torch.zeros(MIB), PageWindow(lambda: None)
        os.seteuid(65534)
        before = most = HOST.in_use()
        with PagingOut(read) if reader == "checkpoint" else window.loading():
            for index, tensor in enumerate(read):
                assert target.copy_(tensor)[-1] == index
                window.limit()
                most = max(most, HOST.in_use())
        os.seteuid(0)
        return most - before, written[3][5].item()

    with closing(RankPool()) as pool:
        [(growth, value)] = pool.run(1, load)
    assert growth < 48 * MIB and value == -1
