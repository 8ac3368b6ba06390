"""The chunked loss within a Trainer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import WIDTH, Residual, Task, llama, tokens
from tests.support.training import (
    assert_like_one_process,
    fit,
    fit_like_plain,
    loader,
    make_trainer,
    on_runtime,
    outcome,
    plain,
    tensor_parallel,
    world,
    zero,
)

VOCABULARY = 8200
BATCHES = tokens([(4, 40)] * 3)


def hugging_face(kind, **settings):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    if kind == "bart":
        sizes |= {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=24, **sizes | settings)
    task = {"bart": "Seq2SeqLM", "bert": "MaskedLM"}.get(kind, "CausalLM")
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Residual(), Residual())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def logits(self, input_ids):
        return self.head(self.blocks(self.embed(input_ids)))

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.logits(input_ids).view(-1, VOCABULARY), labels.flatten())


def assert_applied(run):
    assert (run.report.chunked_loss, run.report.chunked_loss_fallback, run.notices) == (True, None, [])
    assert "Chunked loss: applied." in str(run.report)


class Recurrent(Task):
    """Has no repeated layers, so each of its three is a block."""

    def __init__(self):
        super().__init__(nn.Embedding(VOCABULARY, WIDTH))
        self.cell, self.head = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, VOCABULARY)

    def loss(self, batch):
        logits = self.head(self.cell(self.net(batch["input_ids"]))[0])
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


@pytest.mark.parametrize("options", [{"recompute": "layer"}, {"recompute": "selective"}, {"memory_budget": "90%"}])
def test_a_head_that_is_a_block_is_not_recomputed(options):
    run = fit_like_plain(Recurrent, zero(0, **options), BATCHES)
    assert_applied(run)
    assert {layer.name: layer.recompute for layer in run.report.layers}["head"] == "off"
    assert ("it is a head" in str(run.report)) == ("recompute" in options)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "granite", "bart", "bert"])
def test_hugging_face_models_need_no_change(kind):
    assert_applied(fit_like_plain(lambda: hugging_face(kind), zero(0), BATCHES, validation=BATCHES[:1]))


def test_with_the_engine_recompute_and_accumulation():
    assert_applied(fit_like_plain(HandWritten, on_runtime(recompute="layer"), BATCHES, accumulate_grad_batches=2))


def test_mixed_precision():
    assert_applied(fit_like_plain(HandWritten, zero(0), BATCHES[:2], precision="bf16-mixed", tolerance=1e-2))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_on_ranks_of_which_only_one_has_enough_tokens(ranks, backends, stage):
    def check():
        batches = tokens([(4, 40 if world()[0] == 0 else 8)] * 3)
        for build in (HandWritten, lambda: hugging_face("gpt2")):
            run = fit_like_plain(build, zero(stage), batches, validation=batches[:1])
        return run.report.chunked_loss, run.report.chunked_loss_fallback

    assert ranks.run(2, check) == [
        (True, None),
        (False, "the logits of net.lm_head were whole, as they fit in one piece"),
    ]


def test_under_ddp_that_looks_for_unused_parameters(ranks):
    def check():
        settings = {"find_unused_parameters": True}
        assert_applied(fit_like_plain(HandWritten, zero(0, **settings), BATCHES, oracle=plain(**settings)))

    ranks.run(2, check)


def test_under_tensor_parallelism(ranks):
    def train():
        run = fit(lambda: hugging_face("llama"), tensor_parallel(), BATCHES)
        assert_applied(run)
        return outcome(run)

    assert_like_one_process(ranks.run(4, train), fit(lambda: hugging_face("llama"), "auto", BATCHES))


class ReturnsLogits(Task):
    def training_step(self, batch, batch_idx):
        logits = self.net.logits(batch["input_ids"])
        return {"loss": F.cross_entropy(logits.mT, batch["labels"]), "logits": logits.detach()}

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["logits"].square().mean().item())

    def predict_step(self, batch, batch_idx):
        return self.net.logits(batch["input_ids"])


class StepsByHand(Task):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        logits = self.net.logits(batch["input_ids"])
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(logits.mT, batch["labels"]))
        self.optimizers().step()
        self.losses.append(logits.square().mean().item())


@pytest.mark.parametrize(("task", "stage"), [(ReturnsLogits, 0), (ReturnsLogits, 3), (StepsByHand, 0)])
def test_logits_read_after_the_update_are_those_from_before_it(backends, task, stage):
    run = fit_like_plain(lambda: task(HandWritten()), zero(stage), BATCHES)
    [notice] = run.notices
    assert "net.head" in notice and "kept beyond" in notice and "chunked_loss=False" in notice
    assert "Chunked loss: applied, but the logits of net.head were whole" in str(run.report)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_gradient_read_after_the_update_is_that_from_before_it(stage):
    class KeepsGradient(Task):
        def training_step(self, batch, batch_idx):
            logits = self.net.logits(batch["input_ids"])
            logits.register_hook(lambda gradient: setattr(self, "gradient", gradient))
            return F.cross_entropy(logits.mT, batch["labels"])

        def on_train_batch_end(self, *_):
            self.losses.append(self.gradient.max().item())

    [notice] = fit_like_plain(lambda: KeepsGradient(HandWritten()), zero(stage), BATCHES).notices
    assert "a hook kept their gradient" in notice


def test_native_code_that_reads_the_gradient_is_told_of_the_option():
    class Native(Task):
        def training_step(self, batch, batch_idx):
            logits = self.net.logits(batch["input_ids"])
            logits.register_hook(lambda gradient: torch.from_dlpack(torch.utils.dlpack.to_dlpack(gradient)))
            return F.cross_entropy(logits.mT, batch["labels"])

    with pytest.raises(RuntimeError, match="chunked_loss=False"):
        fit(lambda: Native(HandWritten()), zero(0), BATCHES)


def test_logits_kept_from_a_validation_can_be_read_after_it():
    class Keeping(Task):
        def validation_step(self, batch, batch_idx):
            self.kept = self.net.logits(batch["input_ids"])[:, 1:]

    model = Keeping(HandWritten())
    make_trainer(zero(0)).validate(model, loader(BATCHES[:1]), verbose=False)
    torch.testing.assert_close(model.kept + 0, model.net.logits(BATCHES[0]["input_ids"])[:, 1:], check_device=False)


def test_predictions_are_ordinary_tensors():
    model = ReturnsLogits(HandWritten())
    ours, theirs = (make_trainer(strategy).predict(model, loader(BATCHES[:1]))[0] for strategy in (zero(0), "auto"))
    assert type(ours) is torch.Tensor and torch.equal(ours, theirs)


def test_in_a_module_that_the_user_compiled():
    def build():
        (net := HandWritten()).compile(backend="aot_eager")
        return net

    assert "torch.compile" in fit_like_plain(build, zero(0), BATCHES[:2]).report.chunked_loss_fallback


def test_in_a_compiled_function_that_falls_back_to_eager_code():
    def build():
        model = Recurrent()
        model.loss = torch.compile(model.loss, backend="eager")  # Dynamo does not trace a GRU
        return model

    torch.compiler.reset()
    fit_like_plain(build, zero(0), BATCHES[:2])


def test_with_a_loss_function_that_the_user_compiled():
    def build():
        net = hugging_face("llama")
        net.loss_function = torch.compile(net.loss_function, backend="aot_eager")
        return net

    fit_like_plain(build, zero(0), BATCHES[:2])


@pytest.mark.parametrize(
    ("build", "settings", "reason"),
    [
        (HandWritten, {"chunked_loss": False}, "chunked_loss=False"),
        (HandWritten, {"layers": "net"}, "net.head is inside a block"),
        (lambda: llama(hidden_size=64), {}, "no `nn.Linear` projects to a vocabulary"),
        (llama, {}, "they fit in one piece"),
    ],
)
def test_the_report_says_why_not(build, settings, reason):
    run = fit(build, zero(0, **settings), BATCHES[:1])
    assert not run.report.chunked_loss and reason in run.report.chunked_loss_fallback and reason in str(run.report)
    assert run.notices == []
