"""PyTorch's distributed checkpoints, against its own loader."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_memopt import AggregateCheckpoint, MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import open_checkpoint
from tests.support.foreign import written_by
from tests.support.models import Stack, Task
from tests.support.training import assert_same_weights, fit, world, zero
from tests.support.writers import BATCHES, assert_exact, read_all


class FullySharded(Task):
    def __init__(self):
        super().__init__(Stack())

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def model_parallel():
    return ModelParallelStrategy(data_parallel_size=world()[1], tensor_parallel_size=1)


def assert_agrees_with_dcp(folder, weights_key):
    dcp_to_torch_save(folder, "theirs.pt")
    theirs = torch.load("theirs.pt", weights_only=False)
    assert_exact(read_all(open_checkpoint(folder)), (theirs[weights_key], theirs["optimizer_0"]["state"]))


def test_what_model_parallel_strategy_writes_resumes_under_zero(ranks):
    def save():
        callbacks = [AggregateCheckpoint("merged", "last")]
        run = fit(FullySharded, model_parallel(), BATCHES, callbacks=callbacks, enable_checkpointing=True)
        run.trainer.save_checkpoint("saved.ckpt")
        with pytest.raises(MemOptError, match="does not work under ModelParallelStrategy"):
            fit(FullySharded, model_parallel(), callbacks=[ResumeFromShards("saved.ckpt")])

    ranks.run(3, save)
    assert_agrees_with_dcp("saved.ckpt", "state_dict")
    assert open_checkpoint(next(Path("saved.ckpt").glob("*.distcp"))).step == 3

    expected = fit(Stack, "auto", BATCHES, max_epochs=2).model
    settings = {"max_epochs": 2, "seed": 1}
    resumed = ranks.run(2, lambda: fit(Stack, zero(3), BATCHES, ckpt_path="saved.ckpt", **settings).model.net)
    assert_same_weights(resumed[1], expected.net)
    assert [path.name for path in Path("merged").iterdir()] == ["last.ckpt"]
    assert_same_weights(fit(Stack, "auto", BATCHES, ckpt_path="merged/last.ckpt", **settings).model, expected)


def save_like_fsdp_strategy():
    """That strategy needs a GPU. These are its keys, over tensors cut in two dimensions."""
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    model = torch.nn.Linear(7, 5)
    model.weight = torch.nn.Parameter(distribute_tensor(model.weight.data, mesh, [Shard(1), Shard(0)]))
    model.bias = torch.nn.Parameter(distribute_tensor(model.bias.data, mesh, [Shard(0), Shard(0)]))
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = weight.detach().sin()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer_0": state}, checkpoint_id="saved.ckpt")


def fsdp_job(ranks):
    ranks.run(4, save_like_fsdp_strategy)


def test_tiles_in_two_dimensions_and_what_can_be_wrong_with_them():
    written_by(fsdp_job)
    assert_agrees_with_dcp("saved.ckpt", "model")
    state = open_checkpoint("saved.ckpt")
    assert_exact(state.weights["weight"].read_flat(5, 24), state.weights["weight"].read().flatten()[5:24])
    assert state.optimizers[0].groups[0]["betas"] == (0.9, 0.999)

    metadata = Path("saved.ckpt/.metadata")
    original = metadata.read_bytes()

    def chunks(saved):
        return saved.state_dict_metadata["model.weight"].chunks

    for change, message in [
        (lambda saved: chunks(saved).pop(), "do not hold model.weight"),
        (lambda saved: chunks(saved).__setitem__(0, chunks(saved)[1]), "do not hold model.weight"),
        (lambda saved: setattr(next(iter(saved.storage_data.values())), "relative_path", "../theirs.pt"), "outside"),
    ]:
        change(saved := pickle.loads(original))
        metadata.write_bytes(pickle.dumps(saved))
        with pytest.raises(MemOptError, match=message):
            open_checkpoint("saved.ckpt")
    metadata.write_bytes(original)
    Path("saved.ckpt/__2_0.distcp").unlink()
    with pytest.raises(MemOptError, match=r"__2_0\.distcp cannot be read"):
        open_checkpoint("saved.ckpt")
