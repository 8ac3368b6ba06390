"""Folders that transformers, PEFT and Accelerate write, against those libraries' own runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_memopt import MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import aggregate, open_checkpoint, positions
from lightning_memopt.cli.main import main
from tests.support import huggingface as hf
from tests.support.training import fit, zero
from tests.support.writers import assert_exact, read_all

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("huggingface")
    final = hf.train_with_trainer(hf.llama(), folder / "out")
    hf.train_with_accelerate(hf.llama(), hf.groups_of_trainer, folder / "state")
    hf.llama().save_pretrained(folder / "sharded", max_shard_size="2KB")
    return folder, final


@pytest.fixture
def final(written):
    """Copies the folders here, and returns the weights that the Trainer ended with."""
    shutil.copytree(written[0], ".", dirs_exist_ok=True)
    return written[1]


def carry_on(path, build=hf.llama, strategy="auto", groups=hf.groups_of_trainer, **arguments):
    start = ResumeFromShards(path, **arguments)
    settings = {"callbacks": [start], "gradient_clip_val": 1.0}
    run = fit(lambda: hf.Tuning(build(seed=5), groups), strategy, hf.batches(hf.SAVED), **settings)
    return run.trainer.global_step, run.model.model.state_dict()


def assert_carried_on(outcome, final):
    assert outcome[0] == hf.STEPS
    torch.testing.assert_close(outcome[1], final)


def test_a_sharded_folder_opens_from_any_of_its_paths(final):
    shards = sorted(Path("sharded").glob("*.safetensors"))
    expected = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    assert len(shards) > 2
    for path in ("sharded", "sharded/model.safetensors.index.json", shards[1]):
        assert_exact(read_all(open_checkpoint(path))[0], expected)
    assert main(["aggregate", "sharded", "one.safetensors"]) == 0
    assert_exact(load_file("one.safetensors"), expected)


def test_a_sharded_folder_starts_a_run(final):
    start = ResumeFromShards("sharded", optimizer=False)
    run = fit(lambda: hf.Tuning(hf.llama(5)), zero(0), hf.batches(), callbacks=[start], gradient_clip_val=1.0)
    torch.testing.assert_close(run.model.model.state_dict(), final)


@pytest.mark.parametrize(("path", "format"), [("out/checkpoint-3", "Hugging Face Trainer"), ("state", "Accelerate")])
def test_inspect_and_aggregate_keep_the_optimizer_and_the_step(final, path, format, capsys):
    assert main(["inspect", path, "--json", "--verify"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["format"], summary["step"], summary["optimizers"][0]["groups"]) == (format, 3, [15, 5])
    [theirs] = Path(path).glob("optimizer.*")
    aggregate(theirs, "merged.ckpt")
    merged = torch.load("merged.ckpt")
    assert merged["global_step"] == 3
    assert_exact(merged["optimizer_states"][0]["state"], torch.load(theirs)["state"])
    assert_carried_on(carry_on("merged.ckpt", key_map={"": "model."}), final)


def reversed_groups(model):
    return [group | {"params": group["params"][::-1]} for group in hf.groups_of_trainer(model)[::-1]]


@pytest.mark.parametrize("groups", [hf.groups_of_trainer, reversed_groups])
def test_a_trainers_run_carries_on(final, groups):
    assert_carried_on(carry_on("out/checkpoint-3", groups=groups), final)


@pytest.mark.parametrize("build", [hf.gpt2, hf.lora])
def test_frozen_weights_and_adapters(build):
    final = hf.train_with_trainer(build())
    assert_carried_on(carry_on("out/checkpoint-3", build, zero(0)), final)


def test_a_trainers_run_carries_on_under_zero(final, ranks, backends):
    for outcome in ranks.run(2, lambda: carry_on("out/checkpoint-3", strategy=zero(3))):
        assert_carried_on(outcome, final)


def test_accelerate_with_pickled_weights_and_frozen_ones_in_its_optimizer():
    final = hf.train_with_accelerate(hf.gpt2(), nn.Module.parameters, safe_serialization=False)
    trainable = lambda model: [weight for weight in model.parameters() if weight.requires_grad]  # noqa: E731
    assert_carried_on(carry_on("state", hf.gpt2, groups=trainable), final)


def test_accelerate_on_two_processes_steps_its_scheduler_twice(ranks):
    def train():
        import os

        os.environ.update(WORLD_SIZE="2", RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE="2")
        return hf.train_with_accelerate(hf.llama(), hf.groups_of_trainer)

    final = ranks.run(2, train)[0]
    assert torch.load("state/scheduler.bin")["last_epoch"] == 2 * hf.SAVED
    assert_carried_on(carry_on("state"), final)


def test_two_submodules_that_fit_need_a_key_map(final):
    def build():
        module = hf.Tuning(hf.llama())
        module.teacher = hf.llama()
        return module

    with pytest.raises(MemOptError, match=r"fits model, teacher alike. Choose with key_map=\{'': 'model.'\}"):
        fit(build, "auto", hf.batches(), callbacks=[ResumeFromShards("sharded", optimizer=False)])


def test_shapes_that_leave_a_choice_name_nothing():
    square, row = torch.Size([2, 2]), torch.Size([2])
    shapes = {"a.weight": square, "a.bias": row, "b.weight": square, "b.gain": row}
    assert positions.names_among(shapes, [[row, row], [square, square]])[0] == ["a.bias", "b.gain"]
    assert positions.names_among(shapes, [[square, row], [square, row]]) is None
    assert positions.names_among(shapes, [[square]]) is None


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def replaced_by(other):
    return lambda path: shutil.copy(next(Path().glob(other)), path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("sharded/model-00002*", Path.unlink, r"shards, model-00002-of-\d+.safetensors is missing"),
        ("sharded/model-00002*", cut, r"model-00002-of-\d+.safetensors cannot be read: it is truncated"),
        ("sharded/model-00002*", replaced_by("sharded/model-00001*"), r"model-00002\S+ is from another save"),
        ("sharded/*.index.json", Path.unlink, "index of the shards is missing"),
        ("sharded/*.index.json", cut, "index.json is truncated or damaged"),
        ("out/checkpoint-3/model.safetensors", Path.unlink, "its weights are missing"),
        ("out/checkpoint-3/optimizer.pt", Path.unlink, r"optimizer.pt is missing. Pass --no-optimizer"),
        ("out/checkpoint-3/optimizer.pt", cut, "optimizer.pt is truncated or damaged"),
        ("out/checkpoint-3/optimizer.pt", replaced_by("out/checkpoint-6/optimizer.pt"), "another save: at step 6"),
        ("out/checkpoint-3/trainer_state.json", Path.unlink, "trainer_state.json, which the Trainer writes last"),
        ("out/checkpoint-3/trainer_state.json", cut, "trainer_state.json is truncated or damaged"),
        ("out/checkpoint-3", lambda path: None, "Give the path of one of checkpoint-3, checkpoint-6"),
        ("state/optimizer.bin", Path.unlink, "optimizer.bin is missing"),
        ("state/random_states_0.pkl", Path.unlink, "random_states_0.pkl, which Accelerate writes last"),
    ],
)
def test_damage_is_named(final, file, damage, message):
    damage(path := next(Path().glob(file)))
    with pytest.raises(MemOptError, match=message):
        open_checkpoint(path.parent)


def test_an_index_cannot_lead_out_of_its_folder(final):
    index = {"weight_map": {"model.norm.weight": "../state/model.safetensors"}}
    Path("sharded/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(MemOptError, match="leads outside the checkpoint"):
        open_checkpoint("sharded")
