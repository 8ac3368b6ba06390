"""A real SLURM cluster of two nodes, on the loopback address of this machine."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from lightning_memopt.selfcheck.processes import free_port
from lightning_memopt.waiting import wait_until

# Lightning connects to the first in the alphabet by its name. SLURM takes a config that begins with it for one node.
NODES = ("other", "localhost")

_CONFIG = """
ClusterName=memopt
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
ReturnToService=2
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=DEFAULT CPUs=4 Gres=gpu:4
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=ALL Default=YES
"""


def ask(*command):
    assert "SLURM_CONF" in os.environ, "without it, SLURM's commands look for a cluster on the network"
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def job_field(job, name):
    return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


@contextmanager
def cluster(monkeypatch):
    """A requeued job waits for `cred_expire` before it starts again.

    SLURM's commands go to this cluster meanwhile. Its GPUs are empty files, which SLURM only counts.
    """
    daemons = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd")]
    if os.geteuid() or not all(daemons):
        pytest.skip("needs root, and SLURM's daemons from slurm-wlm")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # a socket's path is short
        settings = {"host": socket.gethostname().partition(".")[0], "ports": [free_port() for _ in range(3)]}
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes=NODES, **settings))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=no_gpu_env\n")
        for index in range(4):
            (folder / f"gpu{index}").touch()
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        for command in ([daemons[0]], *([daemons[1], "-N", node] for node in NODES)):
            daemon = subprocess.Popen([*command, "-D"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)
        assert wait_until(_is_idle, 30), "".join(log.read_text() for log in folder.glob("*.log"))
        stack.callback(_end_jobs)
        yield


def _is_idle():
    with suppress(subprocess.CalledProcessError):
        return ask("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(NODES)


def _end_jobs():
    """They would outlive the daemons."""
    ask("scancel", "--partition=all")
    assert wait_until(lambda: not ask("squeue", "--noheader"), 60)
