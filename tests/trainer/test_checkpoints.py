"""One ordinary Lightning file at every stage, which resumes at any other stage and world size."""

import copy
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightning_memopt import MemOptError
from tests.support.models import Stack, Task
from tests.support.training import assert_same_weights, fit, plain, zero
from tests.support.writers import BATCHES, Assorted
from tests.trainer.test_strategy import run_script


def strategy(stage):
    return plain() if stage is None else zero(stage, offload="optimizer" if stage == 2 else None)


def save(stage, name, build=Assorted, **settings):
    callbacks = [ModelCheckpoint(".", name)]
    return fit(build, strategy(stage), BATCHES, callbacks=callbacks, enable_checkpointing=True, **settings)


def assert_same_optimizer(actual, expected, tolerance=1e-6):
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=1e-4, atol=tolerance, check_device=False)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_file_is_what_plain_lightning_writes(ranks, backends, stage):
    ranks.run(3, lambda: save(stage, "during").trainer.save_checkpoint("after.ckpt"))
    save(None, "plain")
    expected = torch.load("plain.ckpt", weights_only=True)
    for name in ("during.ckpt", "after.ckpt"):
        actual = torch.load(name, weights_only=True)
        assert actual.keys() - {"memopt"} == expected.keys()
        assert list(actual["state_dict"]) == list(expected["state_dict"])
        torch.testing.assert_close(actual["state_dict"], expected["state_dict"], check_device=False)
        assert_same_optimizer(actual["optimizer_states"][0], expected["optimizer_states"][0])
        assert actual["state_dict"]["net.head.weight"].is_set_to(actual["state_dict"]["net.embed.weight"])
    assert sorted(path.name for path in Path().iterdir()) == ["after.ckpt", "during.ckpt", "plain.ckpt"]


@pytest.mark.parametrize(
    ("saved_by", "resumed_by"),
    [
        ((2, 1), (3, 3)),
        ((2, 2), (1, None)),
        ((2, 3), (4, 2)),
        ((3, 3), (1, 1)),
        ((2, 3), (2, 0)),
        ((1, None), (2, 1)),
        ((1, None), (2, 2)),
        ((1, None), (2, 3)),
    ],
    ids=str,
)
def test_resumes_at_another_size_and_stage(ranks, saved_by, resumed_by):
    def resume():
        run = fit(Assorted, strategy(resumed_by[1]), BATCHES, ckpt_path="first.ckpt", max_epochs=2, seed=1)
        assert run.notices == [] and len(run.model.losses) == 3
        return run.model.state_dict()

    ranks.run(saved_by[0], lambda: save(saved_by[1], "first").notices)
    expected = fit(Assorted, "auto", BATCHES, max_epochs=2).model.state_dict()
    for weights in ranks.run(resumed_by[0], resume):
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.exhaustive_but("2", "3")
def test_bf16_master_weights_survive_a_resume(ranks, stage):
    def build():
        # Steps too small for bf16 to register one at a time.
        return Task(Stack(), lambda model: torch.optim.AdamW(model.parameters(), 1e-4))

    def check():
        save(stage, "first", build, precision="bf16-true")
        save(stage, "unbroken", build, precision="bf16-true", max_epochs=2)
        run = save(stage, "resumed", build, precision="bf16-true", max_epochs=2, ckpt_path="first.ckpt", seed=1)
        assert run.model.net.head.weight.dtype == torch.bfloat16

    ranks.run(2, check)
    resumed, unbroken = (torch.load(f"{name}.ckpt")["state_dict"] for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    master = resumed["net.head.weight"]
    assert master.dtype == torch.float32 and not torch.equal(master, master.bfloat16().float())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_opens_without_this_package_even_with_hydra_containers(ranks):
    class Configured(Task):
        def __init__(self, config):
            super().__init__(Stack())
            self.save_hyperparameters(config)

    config = OmegaConf.create({"width": 16, "sizes": [1, "${width}"]})
    ranks.run(2, lambda: save(3, "ours", lambda: Configured(config)).notices)
    result = run_script(
        """
        import sys
        sys.modules.update(lightning_memopt=None, deepspeed=None)
        from tests.support.models import Stack, Task

        class Configured(Task):
            def __init__(self, config):
                super().__init__(Stack())
                assert config == {"width": 16, "sizes": [1, 16]} and config.width == 16

        assert Configured.load_from_checkpoint("ours.ckpt", weights_only=False).net.head.weight.shape == (61, 16)
        """
    )
    assert result.returncode == 0, result.stderr


def test_saving_on_one_rank_only_ends_every_rank_with_the_cause(ranks):
    class Guarded(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.is_global_zero:
                trainer.save_checkpoint("guarded.ckpt")

    def check(stage):
        with pytest.raises(MemOptError, match="Saving a checkpoint needs every rank"):
            fit(Stack, zero(stage, timeout=timedelta(seconds=10)), callbacks=[Guarded()])

    for stage in (0, 3):
        ranks.run(2, check, stage, timeout=60)


def test_a_failed_write_raises_on_every_rank_and_keeps_the_old_file(ranks):
    def check():
        import resource
        import signal

        run = save(2, "kept")
        before = Path("kept.ckpt").read_bytes()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            with pytest.raises(MemOptError, match=r"kept\.ckpt could not be written by rank 0.*File too large"):
                run.trainer.save_checkpoint("kept.ckpt")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert Path("kept.ckpt").read_bytes() == before

    ranks.run(2, check)
    assert [path.name for path in Path().iterdir()] == ["kept.ckpt"]


def test_an_fsspec_url():
    run = fit(Assorted, zero(3), BATCHES)
    run.trainer.save_checkpoint("memory://runs/last.ckpt")
    resumed = fit(Assorted, zero(2), BATCHES, ckpt_path="memory://runs/last.ckpt", max_epochs=2, seed=1)
    assert_same_weights(resumed.model, fit(Assorted, "auto", BATCHES, max_epochs=2).model)


def test_a_path_that_begins_like_a_web_address_is_a_file():
    save(None, "httpd-logs")
    resumed = fit(Assorted, zero(0), BATCHES, ckpt_path="httpd-logs.ckpt", max_epochs=2, seed=1)
    assert_same_weights(resumed.model, fit(Assorted, "auto", BATCHES, max_epochs=2).model)


def test_a_renamed_weight_or_other_groups_are_refused():
    save(None, "first")
    checkpoint = torch.load("first.ckpt")
    renamed = copy.deepcopy(checkpoint)
    renamed["state_dict"]["other"] = renamed["state_dict"].pop("net.gain")
    regrouped = copy.deepcopy(checkpoint)
    regrouped["optimizer_states"][0]["param_groups"][0]["params"].pop()
    for changed, message in [(renamed, "(?s)Missing.*gain.*Unexpected.*other"), (regrouped, "groups of")]:
        torch.save(changed, "changed.ckpt")
        with pytest.raises(RuntimeError, match=message):
            fit(Assorted, zero(3), BATCHES, ckpt_path="changed.ckpt", max_epochs=2)
