"""`lightning_memopt.pl` serves `pytorch_lightning`, beside the names for `lightning.pytorch`."""

import inspect
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import lightning_memopt
import lightning_memopt.pl
from lightning_memopt.pl import AggregateCheckpoint, MemOptError, MemOptStrategy, MemoryReport, ResumeFromShards
from tests.support.models import Attending, Stack, adamw, attending, tokens
from tests.support.training import assert_same_weights, fit, world
from tests.trainer.test_strategy import run_script

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)


class OldTask(pl.LightningModule):
    def __init__(self, build):
        super().__init__()
        torch.manual_seed(0)
        self.net = build()

    def training_step(self, batch):
        return self.net(**batch)

    def configure_optimizers(self):
        return adamw(self)


def old_fit(strategy, build=Stack, ckpt_path=None, **settings):
    """Every rank gets the whole batch."""
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=world()[1],
        plugins=[LightningEnvironment()],
        use_distributed_sampler=False,
        **QUIET | {"max_epochs": 1, "enable_checkpointing": "callbacks" in settings} | settings,
    )
    trainer.fit(model := OldTask(build), DataLoader(tokens(), batch_size=None), ckpt_path=ckpt_path)
    return model


def test_both_names_train_alike_in_one_process():
    assert lightning_memopt.pl.__all__ == lightning_memopt.__all__
    assert inspect.signature(MemOptStrategy) == inspect.signature(lightning_memopt.MemOptStrategy)
    old, new = old_fit("memopt"), fit(Stack, "memopt", accelerator="cpu")
    assert isinstance(old.trainer.strategy, MemOptStrategy) and old.trainer.strategy.report().layers[0].calls
    assert_same_weights(old, old_fit("auto"))
    assert_same_weights(old, new.model)


def test_a_budget_and_the_report():
    model = old_fit(MemOptStrategy(engine="torch", memory_budget="20GiB"), callbacks=[MemoryReport("page.html")])
    assert model.trainer.strategy.report().predicted_peak and "Predicted" in Path("page.html").read_text()


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{"zero_stage": 3}, {"tensor_parallel": 2, "tensor_parallel_plan": Attending.PLAN}])
def test_sharding_saving_and_resuming(ranks, options):
    def train():
        saving = AggregateCheckpoint(".", "{step}", every_n_train_steps=4)
        old_fit(MemOptStrategy(engine="torch", **options), attending, callbacks=[saving])

    ranks.run(2, train)
    unbroken = old_fit("auto", attending, max_epochs=2)
    assert_same_weights(old_fit(MemOptStrategy(engine="torch"), attending, "step=4.ckpt", max_epochs=2), unbroken)
    assert_same_weights(old_fit("auto", attending, callbacks=[ResumeFromShards("step=4.ckpt")]), unbroken)


def test_the_wrong_strategy_names_the_right_import():
    with pytest.raises(ValueError, match=r"for pytorch_lightning, import it from lightning_memopt\.pl>"):
        pl.Trainer(strategy=lightning_memopt.MemOptStrategy())
    with pytest.raises(ValueError, match=r"for lightning\.pytorch, import it from lightning_memopt>"):
        L.Trainer(strategy=MemOptStrategy())


@pytest.mark.skipif(L.__version__.startswith("2.4"), reason="the Trainer refuses it first, with no word from us")
@pytest.mark.parametrize("name", ["AggregateCheckpoint", "MemoryReport", "ResumeFromShards"])
def test_the_wrong_callback_names_the_right_import(name):
    with pytest.raises(MemOptError, match=r"Import it from `lightning_memopt\.pl`"):
        old_fit("auto", callbacks=[getattr(lightning_memopt, name)("path")])
    with pytest.raises(MemOptError, match="Import it from `lightning_memopt`"):
        fit(Stack, "auto", callbacks=[getattr(lightning_memopt.pl, name)("path")], enable_checkpointing=True)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_old_name_needs_no_lightning():
    result = run_script(
        """
        import sys
        sys.modules["lightning"] = None
        import lightning_memopt.pl, pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel

        strategy = lightning_memopt.pl.MemOptStrategy(engine="torch", recompute="layer")
        pl.Trainer(strategy=strategy, devices=1, max_steps=2, logger=False).fit(BoringModel())
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["memopt.py", "memopt"])
@pytest.mark.exhaustive
def test_a_script_named_as_the_command_has_the_strategy_too(name):
    Path(name).write_text("import lightning_memopt, lightning\nlightning.Trainer(strategy='memopt')")
    result = subprocess.run([sys.executable, name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
