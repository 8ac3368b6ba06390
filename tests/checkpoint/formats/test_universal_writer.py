"""`aggregate --to deepspeed`, resumed by DeepSpeed's own engine and compared with the unbroken run."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.cli.main import main
from lightning_memopt.errors import MemOptWarning
from tests.support import huggingface as hf
from tests.support.damage import flip_value
from tests.support.foreign import written_by
from tests.support.models import tokens
from tests.support.training import fit, world, zero
from tests.support.writers import (
    Assorted,
    assert_exact,
    deepspeed_job,
    read_all,
    start_deepspeed,
    write_ort_hdf5,
)

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::lightning_memopt.errors.MemOptWarning")]

BATCHES = tokens([(12, 8)] * 5)


def resume(model, optimizer, scheduler, stage, batches, loss=lambda output: output, clipping=0, **loading):
    """On each rank: has DeepSpeed's engine load `universal` and train on. Returns the step and the weights."""
    deepspeed = start_deepspeed()
    rank, size = world()
    small = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 1000)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": clipping,
        "zero_optimization": {"stage": stage, "memory_efficient_linear": False, **small},
        "checkpoint": {"load_universal": True},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    for number, module in enumerate(model.modules()):
        module.ds_id = number  # the processes have different pasts
    engine.load_checkpoint("universal", **loading)
    for batch in batches:
        engine.backward(loss(engine, {key: value[rank::size] for key, value in batch.items()}))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        outcome = engine.global_steps, {name: value.clone() for name, value in model.state_dict().items()}
    engine.destroy()
    dist.barrier()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
    return outcome


def resume_assorted(stage, batches=BATCHES[3:], optimizer=torch.optim.AdamW, **loading):
    """Its weights start as noise, except for the frozen ones, which DeepSpeed does not load."""
    torch.manual_seed(0)
    model = Assorted()
    for weight in model.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight)
    groups = model.configure_optimizers()["optimizer"].param_groups
    groups = [{key: group[key] for key in ("params", "weight_decay")} for group in groups]
    # The rate and the epsilon must come from the checkpoint.
    optimizer = optimizer(groups, 1.0, **{"fused": True} if stage == 3 and optimizer is torch.optim.AdamW else {})
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
    return resume(model, optimizer, warm_up, stage, batches, lambda engine, batch: engine(batch), **loading)


@pytest.fixture(scope="module")
def unbroken():
    return fit(Assorted, "auto", BATCHES).model.state_dict()


def assert_like(outcomes, step, expected):
    for outcome in outcomes:
        assert outcome[0] == step
        torch.testing.assert_close(outcome[1], dict(expected), rtol=1e-4, atol=1e-5)


def save(strategy):
    fit(Assorted, strategy, BATCHES[:3]).trainer.save_checkpoint("saved.ckpt")


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.exhaustive), 3])
def test_our_shards_carry_on_at_another_world_size(ranks, unbroken, stage):
    ranks.run(2, lambda: save(zero(2, sharded_checkpoints=True, zero_backend="torch" if stage == 1 else "deepspeed")))
    assert main(["aggregate", "saved.ckpt", "universal", "--to", "deepspeed"]) == 0
    assert_like(ranks.run(3, resume_assorted, stage), 5, unbroken)
    assert_exact(read_all(open_checkpoint("universal")), read_all(open_checkpoint("saved.ckpt")))


def test_a_plain_lightning_file_is_named_by_its_order(ranks, unbroken):
    save("auto")
    with pytest.warns(MemOptWarning) as caught:
        aggregate("saved.ckpt", "universal", to="deepspeed")
    assert ["matched by shape" in str(caught[0].message), "net.blocks.0.down.weight" in str(caught[1].message)] == [
        1,
        1,
    ]
    assert_like(ranks.run(2, resume_assorted, 2), 5, unbroken)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_shards_and_its_cpu_adam(ranks, unbroken, stage):
    def with_cpu_adam():
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return resume_assorted(stage, optimizer=DeepSpeedCPUAdam)

    written_by(deepspeed_job, 3, "saved", 5 - stage)
    aggregate("saved", "universal", to="deepspeed")
    assert_like(ranks.run(2, with_cpu_adam), 5, unbroken)


def test_a_trainers_checkpoint_is_named_by_its_configuration(ranks):
    def carry_on():
        model = hf.llama(5, layers=11)
        optimizer, schedule = hf.optimizer_and_schedule(hf.groups_of_trainer(model))
        return resume(model, optimizer, schedule, 2, hf.batches(hf.SAVED), lambda net, batch: net(**batch).loss, 1.0)

    final = hf.train_with_trainer(hf.llama(layers=11))  # the file has layer 10 before layer 2
    aggregate("out/checkpoint-3", "universal", to="deepspeed")
    assert_like(ranks.run(2, carry_on), hf.STEPS, final)
    aggregate("out/checkpoint-3", "merged.ckpt")
    with pytest.raises(MemOptError, match="may not be in the model's order"):
        aggregate("merged.ckpt", "other", to="deepspeed")


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [2, 3])
def test_weights_alone(ranks, stage):
    save(zero(0))
    aggregate("saved.ckpt", "weights.safetensors")
    aggregate("weights.safetensors", "universal", to="deepspeed")
    expected = torch.load("saved.ckpt")["state_dict"]
    assert_like(ranks.run(2, resume_assorted, stage, [], load_module_only=True), 0, expected)
    assert_exact(read_all(open_checkpoint("universal")), (dict(expected), {}))


def test_a_format_without_hyper_parameters_comes_back_alike():
    weights = {"a": torch.randn(40, 3), "b": torch.randn(5), "frozen": torch.randn(2)}
    write_ort_hdf5("ort.{rank}", weights, {name: (weights[name] * 2, weights[name].square()) for name in "ab"}, 2)
    aggregate("ort.0", "universal", to="deepspeed")
    assert_exact(read_all(open_checkpoint("universal")), read_all(open_checkpoint("ort.0")))


def test_what_deepspeed_cannot_take_is_refused_and_nothing_is_written():
    def refused(message, change=lambda saved: None, **arguments):
        change(saved := torch.load("saved.ckpt"))
        torch.save(saved, "changed.ckpt")
        with pytest.raises(MemOptError, match=message):
            aggregate("changed.ckpt", "universal", to="deepspeed", **arguments)

    def without_first_moments(saved):
        for entries in saved["optimizer_states"][0]["state"].values():
            del entries["exp_avg"]

    save(zero(0))
    refused("takes no dtype", dtype=torch.bfloat16)
    refused("has 2 optimizers", lambda saved: saved.update(optimizer_states=saved["optimizer_states"] * 2))
    refused("this optimizer has exp_avg_sq", without_first_moments)
    refused("'../up' cannot be", lambda saved: saved["state_dict"].update({"../up": torch.ones(1)}), optimizer=False)
    flip_value(Path("saved.ckpt"), torch.load("saved.ckpt")["state_dict"]["net.embed.weight"])
    with pytest.raises(MemOptError, match="checksum is wrong"):
        aggregate("saved.ckpt", "universal", to="deepspeed")
    assert sorted(path.name for path in Path().iterdir()) == ["changed.ckpt", "saved.ckpt"]
