"""What a job returns to a sweeper, and Hydra's Optuna and submitit plugins, which have their own `make` target."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import OmegaConf

from lightning_memopt import MemOptError
from tests.cli.project import make_project, shell, train_here
from tests.cli.test_jobs import TRAIN, documented
from tests.support.s3 import download

needs_plugins = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("optuna", "submitit"))), reason="run by `make test-hydra-plugins`"
)
SEARCH = f"{TRAIN} --multirun hydra/sweeper=optuna"
ON_TWO = "torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --no-python"


@pytest.fixture(autouse=True)
def _project():
    make_project()


def last_logged(run_dir="runs/mine"):
    rows = sorted(Path(run_dir).glob("logs/*/metrics.csv"))[-1].read_text().splitlines()
    return float(dict(zip(rows[0].split(","), rows[-1].split(","), strict=True))["loss"])


def metrics_of_jobs():
    return {path.parent.name: json.loads(path.read_text())["loss"] for path in Path("runs/mine").glob("*/metrics.json")}


def test_a_job_returns_its_metric_also_when_resumed_or_finished():
    logging = "trainer.log_every_n_steps=1"
    Path("trouble").write_text("0 2 SIGTERM")
    with pytest.raises(SIGTERMException):
        train_here(logging)
    value = train_here(logging, "optimized_metric=loss")
    assert value == pytest.approx(last_logged())
    assert train_here(logging, "optimized_metric=[loss,loss]") == [value, value]
    with pytest.raises(MemOptError, match=r"the run has no `los`. Did you mean `loss`\?"):
        train_here(logging, "optimized_metric=los")
    assert train_here(logging) is None and not Path("runs/mine/previous").exists()
    assert train_here(logging, "optimized_metric=loss", "model.learning_rate=0.1") != value
    assert json.loads(Path("runs/mine/previous/1/metrics.json").read_text()) == {"loss": value}


@needs_plugins
@pytest.mark.ranks
@pytest.mark.exhaustive
class TestPlugins:
    def assert_found_the_best(self, result, jobs):
        assert result.returncode == 0, result.stderr
        found, values = OmegaConf.load("runs/mine/optimization_results.yaml"), metrics_of_jobs()
        assert len(values) == jobs and found.best_value == min(values.values())
        rate = found.best_params["model.learning_rate"]
        on_one_device = train_here(f"model.learning_rate={rate}", "optimized_metric=loss", "run_dir=alone")
        assert found.best_value == pytest.approx(on_one_device, rel=1e-4)

    def test_optuna_on_two_ranks(self):
        self.assert_found_the_best(shell(f"{documented('Optuna')} hydra.sweeper.n_trials=2"), 2)

    def test_optuna_in_a_bucket(self, bucket):
        search = f"{SEARCH} optimized_metric=loss 'model.learning_rate=interval(0.001,0.1)' hydra.sweeper.n_trials=2"
        result = shell(f"{search} run_dir={bucket}/search")
        shutil.rmtree("runs")
        shutil.copytree(download(f"{bucket}/search"), "runs/mine")
        self.assert_found_the_best(result, 2)

    def test_optuna_under_torchrun_needs_a_seed(self):
        search = f"{ON_TWO} {SEARCH} optimized_metric=loss 'model.learning_rate=interval(0.001,0.1)'"
        assert "memopt: Each rank runs Optuna for itself" in shell(search).stderr
        trials = "hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=1 hydra.sweeper.sampler.n_startup_trials=2"
        self.assert_found_the_best(shell(f"{search} {trials} hydra.sweeper.sampler.seed=0"), 3)

    def test_optuna_without_a_metric_is_refused_before_a_trial(self):
        result = shell(f"{SEARCH} model.learning_rate=0.01,0.02")
        assert result.returncode == 1 and "memopt: Optuna needs a metric" in result.stderr
        assert not list(Path().rglob("*.ckpt"))

    def test_submitit_runs_each_job_on_two_ranks(self):
        result = shell(documented("submitit"))
        assert result.returncode == 0, result.stderr
        assert len(metrics_of_jobs()) == 2 and len(list(Path("runs/mine").glob("*/rank1"))) == 2

    def test_two_trials_with_the_same_values_share_one_run(self):
        twins = "hydra.sweeper.n_trials=2 'model.learning_rate=choice(0.02)' optimized_metric=loss"
        self.assert_found_the_best(shell(f"{SEARCH} hydra/launcher=submitit_local {twins}"), 1)

    def test_an_error_in_a_submitted_job_is_one_message(self):
        result = shell(f"{TRAIN} --multirun hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2")
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert "memopt: With submitit_local, leave tasks_per_node at 1" in result.stderr
