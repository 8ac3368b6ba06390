"""A file for each rank, from the real FSDP and FSDP2, against plain PyTorch."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lightning_memopt import MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.checkpoint.formats import flat_parameters
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import InMemory
from tests.support.foreign import written_by
from tests.support.fsdp_jobs import assert_carries_on, assert_holds_the_run, expected_state, verl_job
from tests.support.training import zero
from tests.support.writers import assert_exact, read_all

ACTOR = Path("saved/global_step_2/actor")


@pytest.mark.parametrize(
    ("size", "version", "settings"),
    [
        pytest.param(3, 2, {}, id="FSDP2"),
        pytest.param(4, 2, {"mesh": ("replicate", "shard")}, id="HSDP"),
        pytest.param(4, 2, {"mesh": ("shard", "tensor")}, id="FSDP2 over tensor parallelism"),
        pytest.param(3, 1, {}, id="ShardedTensors and flat parameters"),
        pytest.param(3, 1, {"mesh": True, "use_orig_params": True}, id="DTensors and original parameters"),
    ],
)
def test_the_ranks_files_merge_and_carry_on(size, version, settings):
    written_by(verl_job, size, version, **settings)
    for path in ("saved", ACTOR, ACTOR / f"optim_world_size_{size}_rank_1.pt"):
        assert_holds_the_run(state := open_checkpoint(path))
    assert state.topology == {"world_size": size} and not state.caveats
    assert bool(state.all_caveats) == ("use_orig_params" in settings)  # that their order is taken for the model's
    assert_carries_on(zero(0), state.all_caveats, ckpt_path="saved")


def test_they_carry_on_under_zero_on_other_ranks_and_from_their_merge(ranks):
    written_by(verl_job, 3, 2)
    ranks.run(2, lambda: assert_carries_on(zero(3), ckpt_path="saved"))
    aggregate("saved", "merged.ckpt")
    assert_carries_on("auto", callbacks=[ResumeFromShards("merged.ckpt")])


def test_on_one_device_the_weights_are_plain_and_the_moments_still_flat():
    written_by(verl_job, 1, 1, use_orig_params=False)
    saved = torch.load(path := ACTOR / "model_world_size_1_rank_0.pt")
    torch.save({name: weight for name, weight in saved.items() if name != "scale"}, path)
    torch.testing.assert_close(read_all(open_checkpoint("saved"))[1], expected_state()[1], rtol=1e-4, atol=1e-6)


def test_a_lost_file_is_named_and_the_weights_do_not_need_the_optimizers():
    written_by(verl_job, 3, 2)
    (ACTOR / "optim_world_size_3_rank_2.pt").unlink()
    with pytest.raises(MemOptError, match=r"optim_world_size_3_rank_N\.pt of rank 2 is missing.*optimizer=False"):
        open_checkpoint("saved")
    assert "lm_head.weight" in open_checkpoint("saved", optimizer=False).ties
    shutil.copytree(ACTOR, ACTOR.with_name("critic"))
    with pytest.raises(MemOptError, match="Give the path of one of actor, critic"):
        open_checkpoint("saved")


def job_of_ones_own(ranks):
    """One file for all that a rank has, at two steps. Each rank has its own statistics of BatchNorm."""

    def save():
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)), mesh=init_device_mesh("cpu", (2,)))
        model(torch.rand(4, 3) + dist.get_rank()).sum().backward()
        for step in (10, 20):
            torch.save({"weights": model.state_dict(), "step": step}, f"step{step}_shard{dist.get_rank()}.pth")
        return {name: getattr(own, "full_tensor", own.clone)() for name, own in model.state_dict().items()}

    return ranks.run(2, save)[0]


def test_files_of_any_name_are_found_from_one_of_them():
    expected = written_by(job_of_ones_own)
    assert_exact(read_all(state := open_checkpoint("step20_shard1.pth"))[0], expected)
    assert state.step == 20 and "differ in 1.running_mean, so the first" in state.caveats[0]
    with pytest.raises(MemOptError, match=r"each of `step10_shardN\S+`, `step20_shardN\S+` could be"):
        open_checkpoint(".")

    Path("step10_shard1.pth").replace("step20_shard1.pth")
    with pytest.raises(MemOptError, match="not from one save"):
        open_checkpoint("step20_shard0.pth")
    for path in ("step10_shard0.pth", shutil.copy("step10_shard0.pth", "model.pt")):
        with pytest.raises(MemOptError, match=r"0\.weight of shape \[5, 3\] is sharded.*A rank's file is missing"):
            open_checkpoint(path)


def pipelined_job(ranks):
    """Two stages of two ranks. Each stage's layer is under its place in the model, and under its place in the stage."""

    def save():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))
        torch.manual_seed(stage := (rank := dist.get_rank()) // 2)
        layer = fully_shard(nn.Linear(3, 4), mesh=mesh["shard"])
        for folder, name in (("global", f"v1.5-{rank + 1}-of-4.pt"), ("local", f"rank{rank}.ckpt")):
            Path(folder).mkdir(exist_ok=True)
            torch.save(layer.state_dict(prefix=f"{stage * (folder == 'global')}."), Path(folder, name))

    ranks.run(4, save)


def test_pipeline_stages_are_not_taken_for_replicas():
    written_by(pipelined_job)
    assert list(open_checkpoint("global").weights) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    with pytest.raises(MemOptError, match=r"rank2\.ckpt has another 0\.weight than an earlier rank's"):
        open_checkpoint("local")
    Path("local/rank2.ckpt").unlink(), Path("local/rank3.ckpt").unlink()
    with pytest.warns(UserWarning, match="Only 2 of the job's 4 ranks have a file here"):
        aggregate("local", "half.safetensors")


def test_a_rank_in_the_name_does_not_make_a_shard():
    torch.save({"lora.weight": torch.ones(8, 2)}, "adapter_rank8.pt")
    assert list(open_checkpoint("adapter_rank8.pt").weights) == ["lora.weight"]


def test_flat_parameters_that_fit_in_two_ways_are_not_guessed():
    weights = {name: InMemory(torch.rand(2, 2)) for name in ("first.weight", "second.weight")}
    moments = {key: {"exp_avg": InMemory(torch.rand(2))} for key in ("#0", "#1")}
    optimizer = OptimizerState([{"params": list(moments)}], moments, has_names=False)
    with pytest.raises(flat_parameters.Unmatched):  # either may be the root's
        flat_parameters.unflattened(optimizer, lambda moment: [moment, moment], weights, 2)
