import pytest
import safetensors.torch
import torch

from lightning_memopt import MemOptError, ResumeFromShards
from tests.support import older_megatron as older
from tests.support.foreign import written_by
from tests.support.models import Stack, Task
from tests.support.training import assert_same_weights, fit, plain, tensor_parallel, zero
from tests.support.writers import (
    BATCHES,
    Assorted,
    deepspeed_job,
    state_of,
    write_ort_flat,
    write_ort_hdf5,
)


def start_from(path, build, strategy, *, steps=6, ckpt_path=None, **options):
    callbacks = [ResumeFromShards(path, **options)]
    return fit(
        build, strategy, BATCHES, callbacks=callbacks, max_steps=steps, max_epochs=-1, seed=1, ckpt_path=ckpt_path
    )


@pytest.mark.parametrize(("size", "stage"), [(1, None), (2, None), (3, 0), (3, 3)])
def test_a_deepspeed_job_carries_on_under_each_strategy(ranks, size, stage):
    def check():
        run = start_from("saved", Assorted, plain() if stage is None else zero(stage))
        assert (run.trainer.global_step, len(run.model.losses), run.notices) == (6, 3, [])
        return run.model.state_dict()

    written_by(deepspeed_job, 2, "saved", 2)
    actual = check() if size == 1 else ranks.run(size, check)[-1]
    torch.testing.assert_close(
        actual, fit(Assorted, "auto", BATCHES, max_epochs=2).model.state_dict(), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(("write", "target"), [(write_ort_hdf5, "{rank}.h5"), (write_ort_flat, "x")])
def test_an_ort_trainer_job_carries_on_under_other_names(ranks, write, target):
    weights, state = state_of(fit(Stack, "auto", BATCHES))
    moments = {
        name.replace("net.", "model_."): (entry["exp_avg"], entry["exp_avg_sq"]) for name, entry in state.items()
    }
    weights = {name.replace("net.", "model_."): value for name, value in weights.items()} | {
        "model_.onnx::Mul": torch.ones(1)
    }
    write(target, weights, moments, 3, mixed=True)

    key_map = {"model_.": "net.", "model_.onnx::": None}
    resumed = ranks.run(2, lambda: start_from(".", Stack, zero(2), key_map=key_map).model.net)
    assert_same_weights(resumed[0], fit(Stack, "auto", BATCHES, max_epochs=2).model.net)
    with pytest.raises(MemOptError, match=r"(?s)Missing from the checkpoint: net\.embed.*Not in the model: model_"):
        start_from(".", Stack, "auto")


def test_the_runs_own_checkpoint_comes_first():
    fit(Stack, "auto", BATCHES).trainer.save_checkpoint("own.ckpt")
    run = start_from("absent", Stack, zero(1), ckpt_path="own.ckpt")
    assert_same_weights(run.model, fit(Stack, "auto", BATCHES, max_epochs=2).model)


@pytest.mark.parametrize("strategy", [lambda: "auto", lambda: zero(3)])
def test_weights_alone_with_one_name_of_a_tie_and_a_new_head(strategy):
    source = Stack(tied=True)
    weights = {name: value for name, value in source.state_dict().items() if not name.startswith("head.")}
    safetensors.torch.save_file(weights, "saved.safetensors")

    def start(**options):
        def build():
            return Task(Stack(tied=True), lambda model: torch.optim.SGD(model.parameters(), lr=0))

        return start_from("saved.safetensors", build, strategy(), key_map="net.{}".format, steps=1, **options)

    with pytest.raises(MemOptError, match="optimizer=False"):
        start()
    with pytest.raises(MemOptError, match=r"Missing from the checkpoint: net\.head\.bias\."):
        start(optimizer=False)
    run = start(optimizer=False, may_lack=["*.bias"])
    assert torch.equal(run.model.net.head.weight, source.embed.weight) and run.trainer.global_step == 1


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda model: torch.optim.AdamW(model.net.blocks.parameters()), r"there but not here: net\.embed"),
        (lambda model: torch.optim.SGD(model.parameters()), "SGD cannot carry on from: exp_avg"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "LBFGS cannot carry on from: exp_avg"),
    ],
)
def test_an_optimizer_that_does_not_fit(optimizer, message):
    fit(Stack, zero(1, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("saved")
    with pytest.raises(MemOptError, match=message):
        start_from("saved", lambda: Task(Stack(), optimizer), "auto")


def test_moments_follow_their_names_into_another_order():
    def reversed_order(model):
        return torch.optim.AdamW(list(model.parameters())[::-1], 1e-2, eps=1e-3, weight_decay=0.1)

    fit(Stack, zero(0), BATCHES).trainer.save_checkpoint("saved.ckpt")
    run = fit(lambda: Task(Stack(), reversed_order), zero(0), BATCHES, ckpt_path="saved.ckpt", max_epochs=2, seed=1)
    assert_same_weights(run.model, fit(Stack, "auto", BATCHES, max_epochs=2).model)


def start_from_megatron(net, *, saved=None, **options):
    """The weights as the run has them at its start."""

    class Still(Task):
        def loss(self, batch):
            return 0 * next(self.parameters()).sum()

    older.write("megatron", older.gpt2().state_dict(), 2, **saved or {})
    model = Still(net, lambda model: torch.optim.SGD(model.parameters()))
    return start_from("megatron", lambda: model, "auto", steps=1, optimizer=False, **options)


@pytest.mark.parametrize(
    "options", [{}, {"key_map": {"": "net."}}, {"saved": {"vocab_size": None}}, {"megatron_args": {"vocab_size": 50}}]
)
def test_megatrons_weights_find_the_hugging_face_model(options):
    run = start_from_megatron(older.gpt2(seed=1), **options)
    assert_same_weights(run.model.net, older.gpt2(), 0)
    assert run.notices == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_head": 2}, "n_head=2 where Megatron had 4"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"vocab_size": 49}, r"Of another shape: net\.transformer\.wte"),
    ],
)
def test_a_hugging_face_model_of_another_structure_is_refused(settings, message):
    with pytest.raises(MemOptError, match=message):
        start_from_megatron(older.gpt2(**settings))


def test_a_hugging_face_model_with_other_settings_is_reported():
    [notice] = start_from_megatron(older.gpt2(activation_function="relu")).notices
    assert "activation_function='relu' where Megatron had 'gelu_new'" in notice


def test_any_other_model_takes_megatrons_names_and_has_its_padding_back():
    key_map = {"": None, "language_model.embedding.word_embeddings.": "net."}
    run = start_from_megatron(torch.nn.Embedding(72, older.WIDTH), key_map=key_map)
    words, padding = run.model.net.weight.split([50, 22])
    assert torch.equal(words, older.gpt2().lm_head.weight) and padding.eq(7).all()


def test_a_marked_embedding_gets_its_part_of_the_padded_vocabulary(ranks):
    class Still(Task):
        def loss(self, batch):
            return 0 * self.net.weight.sum()

    def start():
        part = torch.nn.Embedding(36, older.WIDTH)
        vars(part.weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
        model = Still(part, lambda model: torch.optim.SGD(model.parameters()))
        key_map = {"": None, "language_model.embedding.word_embeddings.": "net."}
        start_from("megatron", lambda: model, tensor_parallel(0), steps=1, optimizer=False, key_map=key_map)
        return part.weight.detach()

    older.write("megatron", older.gpt2().state_dict(), 2)
    assert torch.equal(torch.cat(ranks.run(2, start))[:50], older.gpt2().lm_head.weight)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_into_deepspeeds_cpu_adam(on_deepspeed):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def build():
        return Task(Stack(), lambda model: DeepSpeedCPUAdam(model.parameters()))

    fit(Stack, zero(3, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("saved")
    run = start_from("saved", build, zero(2, offload="optimizer"))
    assert_same_weights(run.model, fit(Stack, "auto", BATCHES, max_epochs=2).model)
