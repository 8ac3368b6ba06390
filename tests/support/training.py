"""Runs a Trainer, and compares what two runs learned."""

import os
import warnings
from dataclasses import dataclass, replace

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_memopt import MemOptStrategy
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.parallel.sharded_tensor import local_of
from tests.support.device import DEVICE, accelerator, random_state
from tests.support.models import Attending, Task, tokens

WeightAveraging = getattr(L.pytorch.callbacks, "WeightAveraging", None)
needs_weight_averaging = pytest.mark.skipif(not WeightAveraging, reason="this Lightning has no WeightAveraging")


def world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def plain(**settings):
    """The oracle: Lightning's own strategy for this many processes."""
    return DDPStrategy(**settings) if world()[1] > 1 else "auto"


def backend():
    """The one that the fixture `backends` or `on_deepspeed` has chosen for this test, if any."""
    return os.environ.get("MEMOPT_TEST_BACKEND")


def held_elements(tensors):
    """How many of their elements this rank has."""
    return sum(local_of(tensor.detach()).numel() for tensor in tensors)


def zero(stage, **settings):
    return (on_runtime if settings.get("engine") == "auto" else MemOptStrategy)(
        **{"engine": "torch", "recompute": "off", "zero_stage": stage, "zero_backend": backend()} | settings
    )


def on_runtime(**settings):
    """`engine="auto"` as it is once ONNX Runtime has proved faster for every block. Other engines are as they are."""
    strategy = MemOptStrategy(**settings)
    strategy._options = replace(strategy._options.usable_on(DEVICE), autotunes=False)
    return strategy


def tensor_parallel(stage=1, size=2, **settings):
    return zero(stage, tensor_parallel=size, **settings)


def planned(stage=1, **settings):
    """For `attending`."""
    return tensor_parallel(stage, tensor_parallel_plan=Attending.PLAN, **settings)


def make_trainer(strategy, **settings):
    defaults = {
        "accelerator": accelerator(),
        "devices": world()[1],
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
    }
    plugins = [LightningEnvironment(), *settings.pop("plugins", [])]
    return L.Trainer(strategy=strategy, plugins=plugins, **defaults | settings)


def data_world(trainer=None):
    """This rank's place among the data-parallel ones, and their number."""
    group = trainer.strategy._options.tensor_parallel if trainer and isinstance(trainer.strategy, MemOptStrategy) else 1
    return tuple(count // group for count in world())


def loader(batches, trainer=None):
    """This rank's rows of each global batch."""
    rank, size = data_world(trainer)
    return DataLoader(
        [{key: value[rank::size].contiguous() for key, value in batch.items()} for batch in batches], batch_size=None
    )


@dataclass
class Run:
    model: Task
    trainer: L.Trainer
    random_state: torch.Tensor
    notices: list[str]

    @property
    def report(self):
        return self.trainer.strategy.report()


def fit(build, strategy, batches=None, *, validation=None, seed=0, ckpt_path=None, **settings):
    """`build` returns a network for a `Task`, or a whole LightningModule."""
    torch.manual_seed(seed)
    model = build()
    model = model if isinstance(model, L.LightningModule) else Task(model)
    trainer = make_trainer(strategy, **settings)
    torch.manual_seed(100 + world()[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MemOptWarning)
        trainer.fit(
            model, loader(batches or tokens(), trainer), validation and loader(validation, trainer), ckpt_path=ckpt_path
        )
    notices = [str(warning.message) for warning in caught if warning.category is MemOptWarning]
    return Run(model, trainer, random_state(), notices)


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=10 * tolerance, atol=tolerance)


def assert_same_training(actual, expected, tolerance=1e-5):
    assert expected.model.losses
    for losses in ("losses", "validation_losses"):
        torch.testing.assert_close(
            getattr(actual.model, losses), getattr(expected.model, losses), rtol=tolerance, atol=0
        )
    assert_same_weights(actual.model, expected.model, tolerance)
    assert torch.equal(actual.random_state, expected.random_state)


def outcome(run):
    """What a rank sends back for `assert_like_one_process`."""
    return run.model.losses, run.model.state_dict(), run.notices


def assert_like_one_process(outcomes, expected, since=0):
    for _, weights, notices in outcomes:
        assert notices == []
        torch.testing.assert_close(weights, expected.model.state_dict(), rtol=1e-4, atol=1e-5)
    mean = torch.tensor([losses for losses, _, _ in outcomes]).mean(0)
    torch.testing.assert_close(mean, torch.tensor(expected.model.losses[since:]))


_references = {}


def reference(run):
    """Calls `run`, unless this test has done so at this point under another backend, stage or offload."""
    if (test := os.environ.get("MEMOPT_TEST_REFERENCE")) is None:
        return run()
    calls = os.environ["MEMOPT_TEST_CALLS"] = os.environ.get("MEMOPT_TEST_CALLS", "") + "."
    if (key := (test, calls, world())) not in _references:
        _references[key] = run()
    return _references[key]


def fit_like_plain(build, strategy, batches=None, *, tolerance=1e-5, oracle=None, **settings):
    """Fits with `strategy` and with plain Lightning, asserts that they agree, and returns the first run."""
    expected = reference(lambda: fit(build, oracle or plain(), batches, **settings))
    actual = fit(build, strategy, batches, **settings)
    assert_same_training(actual, expected, tolerance)
    return actual
