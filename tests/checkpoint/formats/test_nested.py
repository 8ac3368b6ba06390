"""Dicts of the user's own making, in DCP or in one file, and Accelerate's folders, against plain PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from lightning_memopt import MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.cli.main import main
from tests.support import fsdp_jobs
from tests.support.foreign import written_by
from tests.support.fsdp_jobs import accelerate_job, assert_carries_on, assert_holds_the_run, dcp_job
from tests.support.models import Task
from tests.support.training import assert_same_weights, fit, zero


@pytest.mark.parametrize(
    ("job", "path", "rate"),
    [
        (dcp_job, "tutorial", 5.0),
        (dcp_job, "by position", 5.0),
        (dcp_job, "no collectives", 5.0),
        (dcp_job, "titan", 0.01),  # which saves no more of its schedule than the step
        (accelerate_job, "full", 5.0),
        (accelerate_job, "sharded", 5.0),
        (accelerate_job, "sharded/optimizer_0/__1_0.distcp", 5.0),
        (accelerate_job, "per rank/pytorch_model_fsdp_0_rank1.bin", 0.01),
    ],
)
def test_the_model_and_the_optimizer_are_found_under_any_keys(job, path, rate):
    written_by(job)
    assert_holds_the_run(open_checkpoint(path))
    assert main(["inspect", "--verify", path]) == 0
    assert_carries_on(zero(0), rate=rate, ckpt_path=path)


def test_a_schedule_that_is_replayed_to_another_rate_says_so():
    written_by(dcp_job)
    start = ResumeFromShards("titan")
    run = fit(lambda: fsdp_jobs.CarriesOn(rate=5.0), "auto", callbacks=[start], max_steps=3)
    assert run.notices == [
        "This run's own schedule sets the learning rate, unlike the checkpoint's: 2.5 where it had 0.005."
    ]


def test_of_two_models_the_user_chooses_one_and_its_optimizer_follows(capsys):
    written_by(dcp_job)
    assert main(["aggregate", "two", "merged.safetensors"]) == 2
    assert "each of `actor`, `critic` could be the model. Name the model's entry with" in capsys.readouterr().err
    assert main(["inspect", "two"]) == 1 and "whole      unknown" in capsys.readouterr().out
    assert main(["diff", "two", "tutorial", "--model-key", "actor"]) == 0
    assert open_checkpoint("two", model_key="critic").step == 3
    with pytest.raises(MemOptError, match=r"'critc' names no entry with tensors. Give one of `actor`, `critic`"):
        open_checkpoint("two", model_key="critc")
    left_out = "The model is `actor`, so critic, critic_optim is left out."
    assert_carries_on("auto", [left_out], rate=0.01, callbacks=[ResumeFromShards("two", model_key="actor")])


def test_a_trainers_folder_under_fsdp_and_one_with_two_models():
    written_by(accelerate_job)
    Path("sharded/scheduler.bin").rename("sharded/scheduler.pt")
    for rank in range(2):
        Path(f"sharded/random_states_{rank}.pkl").rename(f"sharded/rng_state_{rank}.pth")
    Path("sharded/trainer_state.json").write_text(json.dumps({"global_step": 2}))
    assert_holds_the_run(state := open_checkpoint("sharded"))
    assert state.format == "Hugging Face Trainer"

    shutil.copytree("sharded/pytorch_model_fsdp_0", "sharded/pytorch_model_fsdp_1")
    with pytest.raises(MemOptError, match="each of pytorch_model_fsdp_0, pytorch_model_fsdp_1 could be the model"):
        open_checkpoint("sharded")
    assert_holds_the_run(open_checkpoint("sharded", model_key="pytorch_model_fsdp_0"))
    assert "so pytorch_model_fsdp_1 is left out" in open_checkpoint("sharded/pytorch_model_fsdp_0").caveats[0]


def test_one_file_of_the_users_own_making():
    model, optimizer, scheduler = fsdp_jobs.trained(fsdp_jobs.build())
    saved = {"model_state_dict": model.state_dict(), "opt": optimizer.state_dict(), "lr": scheduler.state_dict()}
    torch.save(saved | {"losses": torch.rand(5), "rng": torch.get_rng_state(), "note": "text"}, "saved.pt")
    assert_holds_the_run(state := open_checkpoint("saved.pt"))
    assert state.trainer["note"] == "text"
    assert_carries_on(zero(0), ["The checkpoint's tensors under losses are not loaded."], ckpt_path="saved.pt")


def test_an_optimizer_is_named_by_its_own_list_or_declined_if_it_has_no_groups():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(reversed(list(model.named_parameters())))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict(), "last_epoch": 4}, "saved.pt")
    state = open_checkpoint("saved.pt")
    assert state.optimizers[0].names == [["bias", "weight"]]
    assert state.trainer == {"last_epoch": 4}

    torch.save({"net": model.state_dict(), "moments": optimizer.state_dict()["state"]}, "saved.pt")
    with pytest.raises(MemOptError, match=r"step, exp_avg, exp_avg_sq, and no groups.*optimizer=False"):
        open_checkpoint("saved.pt")
    assert list(open_checkpoint("saved.pt", optimizer=False).weights) == ["weight", "bias"]


class Adversaries(Task):
    """Two networks of like shapes, whose optimizers are not in the order of their names."""

    def __init__(self, kind=torch.optim.AdamW):
        super().__init__(torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in ("maker", "judge")}))
        self.automatic_optimization, self.kind = False, kind

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.net.judge(self.net.maker(torch.ones(3, device=self.device))).square().sum())
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def configure_optimizers(self):
        optimizers = [self.kind(self.net[name].parameters(), rate) for name, rate in (("maker", 0.1), ("judge", 0.01))]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in optimizers]
        return optimizers, [{"scheduler": scheduler, "interval": "step"} for scheduler in schedulers]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:The lr scheduler dict contains")
@pytest.mark.parametrize("layout", ["apart", "together", "as one"])
def test_several_optimizers_find_their_parameters_in_any_order(layout):
    run = fit(Adversaries, "auto", max_steps=4, max_epochs=-1)
    net, optimizers = run.model.net, dict(zip(("maker", "judge"), run.trainer.optimizers, strict=True))
    if layout == "apart":
        saved = {name: own.state_dict() for name, own in net.items()}
        saved |= {f"{name}_opt": get_optimizer_state_dict(net[name], own) for name, own in optimizers.items()}
    elif layout == "together":
        saved = {"net": net.state_dict()} | {
            name: get_optimizer_state_dict(net, own) for name, own in optimizers.items()
        }
    else:
        saved = {"net": net.state_dict(), "opt": get_optimizer_state_dict(net, optimizers.values()), "step": 4}
    dcp.save(saved | {"callbacks": ["mine"]}, checkpoint_id="saved", no_dist=True)
    start = ResumeFromShards("saved", model_key="." if layout == "apart" else None)
    resumed = fit(Adversaries, zero(0), seed=1, callbacks=[start], max_steps=8, max_epochs=-1)
    assert_same_weights(resumed.model, fit(Adversaries, "auto", max_steps=8, max_epochs=-1).model)
    assert resumed.notices == []
    if layout == "together":
        with pytest.raises(MemOptError, match="Adamax cannot carry on from: exp_avg"):
            fit(lambda: Adversaries(torch.optim.Adamax), zero(0), ckpt_path="saved")


def test_an_optimizer_that_is_named_after_another_model_is_not_this_ones():
    def saved(rate):
        return {"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": [{"params": [0], "lr": rate}]}

    weights = {"weight": torch.ones(2, 2)}
    torch.save({"model": weights, "opt": saved(1), "critic_model": weights, "critic_model_opt": saved(2)}, "saved.pt")
    for key, rate in (("model", 1), ("critic_model", 2)):
        assert [own.groups[0]["lr"] for own in open_checkpoint("saved.pt", model_key=key).optimizers] == [rate]


def test_state_that_a_subclass_of_adam_or_a_key_map_would_spoil_is_refused():
    class Mine(torch.optim.Adam):
        pass

    class Module(Task):
        def configure_optimizers(self):
            return Mine(self.parameters())

    state = {name: {"momentum_buffer": torch.ones(2, 2)} for name in ("weight", "fused")}
    for names, key_map, message in (
        (["weight"], None, "Adam cannot carry on from: momentum_buffer"),
        (["weight", "fused"], lambda name: "net.weight", r"gives the name net\.weight to weight, fused"),
    ):
        optimizer = {"state": {name: state[name] for name in names}, "param_groups": [{"params": names}]}
        torch.save({"model": {"weight": torch.ones(2, 2)}, "opt": optimizer}, "saved.pt")
        start = ResumeFromShards("saved.pt", key_map=key_map)
        with pytest.raises(MemOptError, match=message):
            fit(lambda: Module(torch.nn.Linear(2, 2, bias=False)), zero(0), callbacks=[start])


def test_nested_modules_are_taken_together_if_the_user_says_so():
    torch.save({"nets": {"encoder": {"weight": torch.ones(2, 2)}, "decoder": {7: torch.ones(3, 2)}}}, "saved.pt")
    with pytest.raises(MemOptError, match="`nets` takes them together"):
        open_checkpoint("saved.pt")
    assert list(open_checkpoint("saved.pt", model_key="nets").weights) == ["encoder.weight", "decoder.7"]


def test_what_a_merge_leaves_out_is_named():
    weights = {"dense": torch.ones(2, 2), "sparse": torch.eye(2).to_sparse()}
    torch.save(
        {"state_dict": weights, "state_dict_ema": {"dense": torch.zeros(2, 2)}, "bins": torch.rand(3)}, "saved.pt"
    )
    with pytest.warns(UserWarning) as caught:
        aggregate("saved.pt", "merged.safetensors")
    said = " ".join(str(warning.message) for warning in caught)
    assert all(f"{name} is left out" in said for name in ("state_dict_ema", "sparse")) and "under bins" in said
    assert safetensors.torch.load_file("merged.safetensors")["dense"].all()
    assert not open_checkpoint("saved.pt", model_key="state_dict_ema").weights["dense"].read().any()
