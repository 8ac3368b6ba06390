"""Whole commands on real processes. Those that docs/jobs.md shows are read from it."""

import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from lightning_memopt.selfcheck.processes import free_port
from lightning_memopt.waiting import wait_until
from tests.cli.project import assert_as_if_unbroken, finished, make_project, saved, shell, started, train_here
from tests.support import slurm
from tests.support.pages import snippets

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

TRAIN = "memopt train --config-dir conf recipe=mine"
STAMPED = "'run_dir=runs/${now:%H-%M-%S-%f}'"
SCRIPT = """
import lightning as L
from lightning_memopt import MemOptStrategy
from toy import Toy

L.seed_everything(0)
settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "logger": False}
trainer = L.Trainer(accelerator="cpu", num_nodes=2, strategy=MemOptStrategy(zero_stage=1, engine="torch"), **settings)
trainer.fit(Toy(0.01))
trainer.save_checkpoint("checkpoints/last.ckpt")
"""


def documented(heading):
    [code] = [snippet.code.strip() for snippet in snippets("docs/jobs.md") if snippet.heading == heading]
    return code


def seen_by_ranks(run_dir):
    return [path.read_text().split() for path in sorted(Path(run_dir).glob("rank*"))]


@pytest.mark.exhaustive
def test_a_sweep_runs_each_job_once_on_both_ranks():
    make_project()
    result = shell(f"{documented('Sweeps')} strategy.zero_stage=1 hydra.job.chdir=true")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(list(Path().rglob("last.ckpt"))) == 2
    for rate in ("0.01", "0.02"):
        run_dir = Path(f"runs/mine/model.learning_rate={rate}").resolve()
        assert seen_by_ranks(run_dir) == [[rate, str(run_dir / "checkpoints"), "0"]] * 2
        assert_as_if_unbroken(run_dir, float(rate))
    lines = [line for line in result.stdout.splitlines() if line]
    job = lines[: len(lines) // 2]
    assert job[0].startswith("Training on 2 processes") and re.match(r"100% 6/6 .*loss=", job[1])
    assert job[-1].startswith("Saved step 6") and len(job) < 9 and result.stdout.count("ZeRO stage 1") == 2


def test_sigterm_to_one_rank_in_a_time_stamped_folder_and_one_device_carries_on():
    make_project()
    Path("trouble").write_text("1 2 SIGTERM")
    result = shell(f"{TRAIN} trainer.devices=2 {STAMPED}")
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, "")
    [run_dir] = Path("runs").iterdir()
    assert seen_by_ranks(run_dir) == [["0.01", str(run_dir.resolve() / "checkpoints"), "0"]] * 2
    assert result.stdout.count("A signal stopped the run at step 2") == 1
    train_here(f"run_dir={run_dir}")
    assert seen_by_ranks(run_dir)[0][-1] == "2"
    assert_as_if_unbroken(run_dir)


@pytest.mark.exhaustive
def test_an_error_on_all_ranks_is_one_message():
    make_project()
    result = shell(f"{TRAIN} trainer.devices=2 strategy.layers=absent")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"memopt: .*absent.*\n", result.stderr)


@pytest.mark.exhaustive
def test_forked_ranks():
    make_project()
    result = shell(f"{TRAIN} trainer.devices=2 +strategy.start_method=fork")
    assert (result.returncode, result.stderr, result.stdout.count("Saved step 6")) == (0, "", 1)
    assert_as_if_unbroken()


@pytest.mark.exhaustive
def test_torchrun_has_one_time_stamped_folder():
    make_project()
    result = shell(f"torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --no-python {TRAIN} {STAMPED}")
    assert result.returncode == 0, result.stderr
    [run_dir] = Path("runs").iterdir()
    assert len(seen_by_ranks(run_dir)) == 2 and result.stdout.count("Saved step 6") == 1


@pytest.mark.exhaustive
def test_the_slurm_script_is_requeued_by_its_signal_and_by_the_scheduler(monkeypatch):
    make_project()
    Path("job").write_text(documented("SLURM"))
    Path("trouble").write_text("1 2 any")
    output = Path("slurm-1.out")

    def reaches(condition):
        assert wait_until(condition, 120), output.exists() and output.read_text()

    def interrupt(command, restarts):
        """Returns the signal that a rank got, and the step that was saved."""
        reaches(Path("waiting").exists)
        slurm.ask("scontrol", *command.split())
        reaches(lambda: (slurm.job_field(1, "RestartCnt"), slurm.job_field(1, "State")) == (restarts, "PENDING"))
        heard = Path("waiting").read_text()
        Path("waiting").unlink()
        return heard, saved()["global_step"]

    with slurm.cluster(monkeypatch):
        submitted = shell("sbatch --parsable --ntasks-per-node=1 job", MASTER_PORT=str(free_port()))
        assert submitted.stdout == "1\n", submitted.stderr
        assert interrupt("update job=1 TimeLimit=5", "1") == ("SIGUSR1", 2)  # five minutes before the limit
        Path("trouble").write_text("0 8 any")
        slurm.ask("scontrol", "update", "job=1", "TimeLimit=60")
        assert interrupt("requeue 1", "2") == ("SIGTERM", 5)  # as a preemption does
        reaches(lambda: slurm.job_field(1, "State") in ("COMPLETED", "FAILED"))
        assert slurm.job_field(1, "State") == "COMPLETED", output.read_text()
    said = output.read_text()
    assert re.findall(r"(Training|from step \d) on 2 processes", said) == ["Training", "from step 2", "from step 5"]
    assert "Traceback" not in said and "warning" not in said
    assert_as_if_unbroken()


@pytest.mark.exhaustive
def test_any_script_is_requeued_and_resumes_from_its_hpc_checkpoint(monkeypatch):
    make_project()
    Path("script.py").write_text(SCRIPT)
    Path("job").write_text(re.sub("memopt train.*", "python script.py", documented("SLURM")))
    Path("trouble").write_text("1 6 SIGUSR1")
    with slurm.cluster(monkeypatch):
        shell("sbatch --ntasks-per-node=1 job", MASTER_PORT=str(free_port()))
        assert wait_until(lambda: slurm.job_field(1, "State") in ("COMPLETED", "FAILED"), 240)
        ended = slurm.job_field(1, "State"), slurm.job_field(1, "RestartCnt")
    said = Path("slurm-1.out").read_text()
    assert ended == ("COMPLETED", "1") and "did not requeue" not in said, said
    assert [path.name for path in Path().glob("hpc*")] == ["hpc_ckpt_1.ckpt"]
    assert [seen[2::3] for seen in seen_by_ranks(".")] == [["0", "4"]] * 2
    assert_as_if_unbroken(".")


@pytest.mark.exhaustive
def test_two_nodes_with_no_shared_folder_outlive_a_killed_worker(nodes):
    Path("job").mkdir()
    Path("hosts").write_text("127.0.0.1 localhost\n192.0.2.1 node0\n192.0.2.2 node1\n")
    Path("command").write_text(documented("torchrun"))
    with ExitStack() as stack:
        processes = []
        for node, namespace in enumerate(nodes):
            make_project(f"disk{node}", "save_every_minutes: 0\n")
            Path(f"disk{node}/trouble").write_text("1 9 SIGKILL")
            # Each has a name of its own, and its own disk at the same path.
            boot = f"hostname node{node} && mount --bind hosts /etc/hosts && mount --bind disk{node} job"
            command = f"ip netns exec {namespace} unshare --uts --mount sh -c '{boot} && cd job && bash ../command'"
            processes.append(stack.enter_context(started(command, HEAD="node0", DEVICES="1")))
        results = [finished(process) for process in processes]
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    assert [Path(f"disk{node}/runs/mine/checkpoints/last.ckpt").exists() for node in range(2)] == [True, False]
    for node in range(2):
        assert seen_by_ranks(f"disk{node}/runs/mine")[0][2::3] == ["0", "4"]
    assert not list(Path().rglob(".received*"))
    assert_as_if_unbroken("disk0/runs/mine")
