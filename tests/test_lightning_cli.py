"""The strategy and the callbacks, from `LightningCLI`'s YAML."""

import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_memopt
from tests.support.device import DEVICE
from tests.support.models import Attending, Residual, Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, loader

CONFIG = """
seed_everything: 1
trainer:
  accelerator: cpu
  devices: 1
  max_steps: 8
  logger: false
  limit_val_batches: 0
  use_distributed_sampler: false
  enable_progress_bar: false
  enable_model_summary: false
  gradient_clip_val: 0.5
  strategy:
    class_path: lightning_memopt.MemOptStrategy
    init_args:
      engine: torch
      layers: ["net.blocks.*"]
      recompute: layer
      zero_stage: 2
      offload: optimizer
      deepspeed_config: {zero_optimization: {reduce_bucket_size: 1000}}
      cache_dir: graphs
      timeout: "0:05:00"
  callbacks:
    - class_path: lightning_memopt.AggregateCheckpoint
      init_args: {dirpath: checkpoints, save_last: true, safetensors: true}
    - class_path: lightning_memopt.ResumeFromShards
      init_args: {path: start.ckpt, key_map: {net.: net., unused.: null}, may_lack: ["*.adapter.*"]}
    - class_path: lightning_memopt.MemoryReport
      init_args: {path: memory.html}
"""


class Module(Task):
    def __init__(self):
        super().__init__(Stack())

    def train_dataloader(self):
        return loader(tokens())


@pytest.fixture(autouse=True)
def _config(monkeypatch, _in_temporary_folder_with_own_environment):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    Path("job.yaml").write_text(CONFIG.replace("accelerator: cpu", f"accelerator: {DEVICE}"))


@pytest.fixture
def printed(capsys):
    def print_config(*arguments):
        with pytest.raises(SystemExit, match="0"):
            LightningCLI(Module, args=["fit", *arguments, "--print_config"])
        return capsys.readouterr().out

    return print_config


def test_the_printed_config_trains_as_plain_lightning_does(printed):
    fit(Stack, "auto", gradient_clip_val=0.5).trainer.save_checkpoint("start.ckpt")
    Path("printed.yaml").write_text(first := printed("--config=job.yaml"))
    assert printed("--config=printed.yaml") == first

    cli = LightningCLI(Module, args=["fit", "--config=printed.yaml"])
    assert_same_weights(cli.model, fit(Stack, "auto", gradient_clip_val=0.5, max_epochs=2).model)
    report = cli.trainer.strategy.report()
    assert (report.zero_stage, report.offload) == (2, "optimizer")
    assert [layer.recompute for layer in report.layers] == ["layer"] * 3
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 8 and Path("checkpoints/last.safetensors").exists()
    assert "net.blocks.0" in Path("memory.html").read_text()


def test_the_config_above_has_every_public_callback():
    public = [getattr(lightning_memopt, name) for name in lightning_memopt.__all__]
    callbacks = {f"lightning_memopt.{kind.__name__}" for kind in public if issubclass(kind, L.Callback)}
    assert {entry["class_path"] for entry in yaml.safe_load(CONFIG)["trainer"]["callbacks"]} == callbacks


def strategy_from(**options):
    strategy = {"class_path": "lightning_memopt.MemOptStrategy", **options}
    return LightningCLI(Module, run=False, args={"trainer": {"strategy": strategy}}).trainer.strategy


def test_options_that_are_not_plain_values():
    plan = {glob: list(rule) if isinstance(rule, tuple) else rule for glob, rule in Attending.PLAN.items()}
    given = {
        "layers": ["tests.support.models.Residual", "net.head"],
        "tensor_parallel_plan": plan,
        "memory_budget": "80%",
    }
    strategy = strategy_from(init_args=given | {"timeout": "0:05:00", "find_unused_parameters": True})
    expected = lightning_memopt.MemOptStrategy(
        layers=[Residual, "net.head"], tensor_parallel_plan=Attending.PLAN, memory_budget="80%"
    )
    assert strategy._options == expected._options
    assert strategy._timeout == timedelta(minutes=5) and strategy._ddp_kwargs == {"find_unused_parameters": True}


def test_the_strategy_by_its_registered_name():
    cli = LightningCLI(Module, run=False, args=["--trainer.strategy=memopt"])
    assert isinstance(cli.trainer.strategy, lightning_memopt.MemOptStrategy)


def test_recompute_off_needs_no_quotes():
    """YAML 1.1 reads a bare `off` as false."""
    Path("off.yaml").write_text(CONFIG.replace("recompute: layer", "recompute: off"))
    assert LightningCLI(Module, run=False, args=["--config=off.yaml"]).trainer.strategy._options.recompute == "off"
