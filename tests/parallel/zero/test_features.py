"""Lightning's features give DDP's result under ZeRO, on both backends."""

import copy
import gc
import weakref
from types import MethodType

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelSummary
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import get_ema_avg_fn

from tests.support.device import DEVICE
from tests.support.models import Residual, Stack, Task, gpt2, sgd, tokens
from tests.support.training import (
    WeightAveraging,
    assert_same_training,
    assert_same_weights,
    backend,
    fit,
    fit_like_plain,
    held_elements,
    loader,
    make_trainer,
    needs_weight_averaging,
    plain,
    world,
    zero,
)

pytestmark = pytest.mark.usefixtures("backends")
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])
# Offload takes the gradient down another path.
LAYOUTS = pytest.mark.parametrize(
    ("stage", "offload"), [(1, None), (1, "optimizer"), (2, None), (2, "optimizer"), (3, None), (3, "all")]
)


@LAYOUTS
def test_accumulation_flushes_the_short_last_window(ranks, stage, offload):
    def check():
        strategy = zero(stage, offload=offload)
        run = fit_like_plain(Stack, strategy, tokens([(4, 8)] * 7), accumulate_grad_batches=3, max_epochs=2)
        assert run.trainer.global_step == 6

    ranks.run(2, check)


@STAGES
def test_accumulation_that_changes_between_epochs(ranks, stage):
    def check():
        fit_like_plain(Stack, zero(stage), callbacks=[GradientAccumulationScheduler({0: 3, 1: 2})], max_epochs=2)

    ranks.run(2, check)


class LoggingNorm(Task):
    def on_before_optimizer_step(self, optimizer):
        strategy = self.trainer.strategy
        gradients = [weight.grad for weight in self.parameters()]
        norm = strategy.grad_norm() if hasattr(strategy, "grad_norm") else nn.utils.get_total_norm(gradients)
        self.validation_losses.append(norm.item())


@LAYOUTS
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_and_the_norm_before_it(ranks, stage, offload, algorithm):
    def check():
        settings = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
        run = fit_like_plain(lambda: LoggingNorm(Stack(), sgd), zero(stage, offload=offload), **settings)
        assert min(run.model.validation_losses) > 0.1 and run.notices == []

    ranks.run(2, check)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_clipped_update_has_the_norm_asked_for(ranks, stage):
    class Huge(LoggingNorm):
        def loss(self, batch):
            return 1e4 * super().loss(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def check():
        config = (
            {"gradient_clipping": 0.1, "zero_optimization": {"round_robin_gradients": True}}
            if stage and backend() == "deepspeed"
            else None
        )
        run = fit(lambda: Huge(Stack()), zero(stage, deepspeed_config=config), tokens()[:1], gradient_clip_val=0.1)
        torch.manual_seed(0)
        before, after = (nn.utils.parameters_to_vector(net.parameters()) for net in (Stack(), run.model.net))
        assert (after - before).norm().item() == pytest.approx(0.1, rel=1e-4)
        assert run.model.validation_losses[0] > 1e3

    ranks.run(2, check)


class Scheduled(Task):
    def __init__(self, plateau):
        super().__init__(Stack(tied=True))
        self.plateau = plateau
        self.net.blocks[0].requires_grad_(False)

    def on_train_epoch_end(self):
        self.log("stuck", 1.0)

    def configure_optimizers(self):
        frozen = list(self.net.blocks[0].parameters())
        rest = [weight for weight in self.parameters() if weight.requires_grad]
        groups = [
            {"params": frozen},
            {"params": [weight for weight in rest if weight.ndim > 1], "weight_decay": 0.5},
            {"params": []},
            {"params": [weight for weight in rest if weight.ndim == 1], "weight_decay": 0.0, "lr": 0.03},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
        if self.plateau:
            scheduler = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "stuck"}
        else:  # also moves the betas
            cycle = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.1, 0.05], total_steps=12)
            scheduler = {"scheduler": cycle, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


@STAGES
@pytest.mark.parametrize("plateau", [False, True])
def test_schedulers_over_parameter_groups(ranks, stage, plateau):
    def check():
        run = fit_like_plain(lambda: Scheduled(plateau), zero(stage), max_epochs=3)
        assert run.trainer.optimizers[0].param_groups[1]["lr"] < 1e-3

    ranks.run(2, check)


class SignMomentum(torch.optim.Optimizer):
    """Element-wise, and unknown to the strategy."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight -= group["lr"] * (100 * average.lerp_(weight.grad, 0.5)).tanh()
        return loss


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.exhaustive_but("deepspeed-2", "torch-2")
def test_every_element_wise_optimizer(ranks, stage):
    def check():
        optimizers = [SignMomentum, lambda weights: torch.optim.AdamW(weights, eps=1e-3, fused=True)]
        optimizers += [getattr(torch.optim, name) for name in ("ASGD", "Adadelta", "RAdam")]
        for name in ("Adagrad", "Adamax", "NAdam", "RMSprop"):
            optimizers.append(lambda weights, name=name: getattr(torch.optim, name)(weights, eps=1e-3))
        for make in optimizers:
            fit_like_plain(lambda make=make: Task(Stack(), lambda model: make(model.parameters())), zero(stage))

    ranks.run(2, check)


@STAGES
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_training_step_that_returns_none(stage, accumulate):
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (0, 2, 3, 5) else loss

    fit_like_plain(lambda: Skipping(Stack()), zero(stage), tokens([(4, 8)] * 8), accumulate_grad_batches=accumulate)


@STAGES
def test_none_on_several_ranks_is_refused_as_under_ddp(ranks, stage):
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            return None

    def check():
        for strategy in (plain(), zero(stage)):
            with pytest.raises(RuntimeError, match="returning None in distributed training"):
                fit(lambda: Skipping(Stack()), strategy)

    ranks.run(2, check)


@STAGES
def test_hooks_fire_as_often_and_in_the_same_order(ranks, stage):
    def recorded(base, names, calls):
        def hook(name):
            return lambda *args, **kwargs: calls.append(name) or getattr(base, name)(*args, **kwargs)

        return type("Recorded", (base,), {name: hook(name) for name in names})

    def hooks_under(strategy):
        calls = []
        callback_hooks = [name for name in vars(L.Callback) if name.startswith("on_")]
        own = ["backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad", "training_step"]
        module = recorded(Task, own + [name for name in callback_hooks if hasattr(Task, name)], calls)

        def optimizer(model):
            made = sgd(model)
            made.register_step_post_hook(lambda *_: calls.append("optimizer's own hook"))
            return made

        callbacks = [recorded(L.Callback, callback_hooks, calls)()]
        settings = {"accumulate_grad_batches": 3, "enable_checkpointing": True, "num_sanity_val_steps": 1}
        fit(lambda: module(Stack(), optimizer), strategy, validation=tokens()[:2], callbacks=callbacks, **settings)
        return calls

    for ours, theirs in ranks.run(2, lambda: (hooks_under(zero(stage)), hooks_under(plain()))):
        assert ours == theirs and "optimizer's own hook" in ours


@STAGES
def test_bf16_mixed_keeps_weights_and_gradients_in_float32(ranks, stage):
    class Checking(Residual):
        def forward(self, x):
            assert self.up.weight.dtype == torch.float32 and self.up(x).dtype == torch.bfloat16
            return super().forward(x)

    def check():
        fit_like_plain(lambda: Stack([Checking(), Checking()]), zero(stage), precision="bf16-mixed")

    ranks.run(2, check)


@LAYOUTS
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_loss_scaling_with_clipping_and_an_overflow_on_one_rank(ranks, stage, offload, algorithm):
    class Overflowing(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e9 if (batch_idx, self.global_rank) == (1, 1) else 1)

    def run(strategy):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, growth_interval=3)
        settings = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
        plugins = [MixedPrecision("16-mixed", DEVICE, scaler)]
        return fit(lambda: Overflowing(Stack()), strategy, tokens([(4, 8)] * 4), plugins=plugins, **settings), scaler

    def check():
        (expected, their_scaler), (actual, scaler) = run(plain()), run(zero(stage, offload=offload))
        assert_same_training(actual, expected, 1e-4)
        assert scaler.state_dict() == their_scaler.state_dict() and scaler.get_scale() == 512
        assert actual.notices == []

    ranks.run(2, check)


@STAGES
def test_weights_changed_by_hand_stay_changed(ranks, stage):
    class Clamping(Task):
        def on_train_batch_end(self, *_):
            with getattr(self.trainer.strategy, "gathered_weights", torch.no_grad)():
                self.net.head.weight.data.clamp_(-0.1, 0.1)
                self.validation_losses.append(self.loss(move_data_to_device(tokens()[0], self.device)).item())

    def check():
        for offload in (None, "optimizer"):
            fit_like_plain(lambda: Clamping(Stack()), zero(stage, offload=offload))

    ranks.run(2, check)


@STAGES
@needs_weight_averaging
def test_weight_averaging_resumes_on_one_process(ranks, stage, tmp_path):
    batches = tokens([(4, 8)] * 5)

    def run(strategy, name, **settings):
        average = WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
        saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, name, enable_version_counter=False)
        settings |= {"callbacks": [average, saving], "enable_checkpointing": True}
        return fit(Stack, strategy, batches, validation=batches[:1], **settings)

    ranks.run(2, lambda: assert_same_training(run(zero(stage), "ours"), run(plain(), "theirs")))
    ours = run(zero(stage), "resumed", ckpt_path=tmp_path / "ours.ckpt", max_epochs=2, seed=1)
    theirs = run("auto", "resumed", ckpt_path=tmp_path / "theirs.ckpt", max_epochs=2, seed=1)
    assert ours.model.validation_losses == pytest.approx(theirs.model.validation_losses)
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize("example", [None, tokens()[0]], ids=["no example", "example"])
def test_the_summary_counts_whole_weights(ranks, example):
    class Noting(ModelSummary):
        def summarize(self, rows, total, trainable, *args, **kwargs):
            self.shown = (rows, total, trainable)

    class WithForward(Scheduled):
        def forward(self, **batch):
            return self.net(**batch)

    def summary_under(strategy):
        model, summary = WithForward(plateau=False), Noting(max_depth=3)
        model.example_input_array = example
        fit(lambda: model, strategy, callbacks=[summary], enable_model_summary=True)
        return getattr(summary, "shown", None)

    ours, theirs = ranks.run(2, lambda: (summary_under(zero(3)), summary_under(plain())))[0]
    assert ours == theirs and ours[1] > ours[2] > 0


# Evaluation


@STAGES
def test_entry_points_in_any_order_and_a_second_fit_at_another_stage(ranks, stage, tmp_path):
    def session(first, second, path):
        torch.manual_seed(0)
        model, data = Task(Stack(tied=True)), loader(tokens())
        trainer = make_trainer(first, num_sanity_val_steps=1)
        predictions = trainer.predict(model, data)
        trainer.validate(model, data, verbose=False)
        trainer.fit(model, data, data)
        trainer.test(model, data, verbose=False)
        trainer.save_checkpoint(path)
        make_trainer(second).fit(model, data)
        trained = copy.deepcopy(model)
        predictions += trainer.predict(model, data, ckpt_path=path)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, data, ckpt_path=path)
        return [model.losses, model.validation_losses, predictions, model.state_dict(), trained.state_dict()]

    def check():
        ours = session(zero(stage), zero(stage % 3 + 1), tmp_path / "ours.ckpt")
        torch.testing.assert_close(ours, session(plain(), plain(), tmp_path / "theirs.ckpt"), rtol=1e-4, atol=1e-5)

    ranks.run(2, check)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("engine", ["torch", "ort"])
@pytest.mark.exhaustive_but("deepspeed-torch-1", "torch-torch-2")
def test_inference_mode_does_not_poison_partitioned_weights(ranks, size, engine):
    class Inferring(Task):
        def validation_step(self, batch, batch_idx):
            with torch.inference_mode():
                super().validation_step(batch, batch_idx)

    def check():
        settings = {"validation": tokens()[:2], "num_sanity_val_steps": 1, "val_check_interval": 2}
        run = fit_like_plain(lambda: Inferring(Stack()), zero(3, engine=engine), **settings)
        assert_same_weights(run.model, fit(Stack, plain()).model)

    ranks.run(size, check)


@STAGES
def test_uneven_batch_counts(ranks, stage):
    class Logging(Task):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("loss", self.validation_losses[-1], sync_dist=True, batch_size=1)
            if stage == 3 and hasattr(self.trainer.strategy, "report"):
                assert (
                    sum(type(block.up._parameters["weight"]) is nn.Parameter for block in self.net.blocks) <= 2
                )  # one for each rank

    def check():
        validation = tokens()[: 3 - world()[0]]
        run = fit_like_plain(lambda: Logging(Stack()), zero(stage), validation=validation, max_epochs=2)
        assert len(run.trainer.predict(run.model, loader(validation))) == len(validation)

    ranks.run(2, check, timeout=60)


@STAGES
def test_generation_of_different_lengths_and_a_collective_after_it(ranks, stage):
    class Generating(Task):
        def validation_step(self, batch, batch_idx):
            prompt, length = batch["input_ids"], 2 + 3 * self.global_rank
            output = self.net.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=length)
            self.validation_losses += self.all_gather(output.sum()).tolist()

    ranks.run(2, lambda: fit_like_plain(lambda: Generating(gpt2()), zero(stage), validation=tokens()[:2]) and None)


# Building in `configure_model`


class Deferred(Task):
    def __init__(self, build):
        super().__init__(None)
        self.build = build

    def configure_model(self):
        if self.net is None:
            self.net = self.build().train()
            self.held = held_elements(self.parameters()) / sum(weight.numel() for weight in self.parameters())

    def configure_optimizers(self):
        matrices = [weight for weight in self.parameters() if weight.ndim > 1]
        vectors = [weight for weight in self.parameters() if weight.ndim == 1]
        return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.01, eps=1e-3)


class SelfInitializing(Stack):
    def __init__(self):
        super().__init__(tied=True)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks[0].up.weight.data.mul_(3)
        nn.init.zeros_(self.head.bias)
        self.blocks[1].apply(lambda module: isinstance(module, nn.Linear) and nn.init.xavier_normal_(module.weight))


@pytest.mark.parametrize("source", ["constructor", "config", "pretrained"])
def test_configure_model_builds_the_model_partitioned(ranks, source, tmp_path):
    torch.manual_seed(0)
    gpt2().save_pretrained(tmp_path / "saved")

    def pretrained():
        from transformers import GPT2LMHeadModel

        return GPT2LMHeadModel.from_pretrained(tmp_path / "saved")

    def check():
        build = {"constructor": SelfInitializing, "config": gpt2, "pretrained": pretrained}[source]
        run = fit_like_plain(lambda: Deferred(build), zero(3))
        assert run.model.held < 0.6 or backend() == "torch"  # which shards it afterwards
        run.trainer.save_checkpoint(path := tmp_path / "deferred.ckpt")

        resumed = fit(lambda: Deferred(build), zero(3), ckpt_path=path, max_epochs=2)
        assert resumed.model.held == run.model.held
        assert_same_weights(resumed.model, fit(lambda: Deferred(build), plain(), max_epochs=2).model)
        make_trainer(zero(3)).validate(tested := Deferred(build), loader(tokens()), ckpt_path=path, verbose=False)
        assert_same_weights(tested, run.model)

    ranks.run(2, check)


class Spectral(Stack):
    """Its complex weights are stored as pairs, behind a weight with an odd number of elements."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.odd, block.pairs = nn.Parameter(torch.ones(1, 1, 1)), nn.Parameter(torch.randn(9, 2))
            block.forward = MethodType(self.filtering, block)

    @staticmethod
    def filtering(block, x):
        weight, spectrum = torch.view_as_complex(block.pairs), torch.fft.rfft(x * block.odd)
        x = torch.fft.irfft(spectrum * weight + spectrum * weight.conj() + spectrum.real * weight.conj().imag)
        return type(block).forward(block, x / 4)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_weight_that_is_viewed_as_complex(ranks, stage):
    ranks.run(2, lambda: fit_like_plain(Spectral, zero(stage), tolerance=1e-4) and None)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_trained_model_is_freed(ranks, stage):
    def fold():
        model = fit(Stack, zero(stage, recompute="layer"), validation=tokens()[:1]).model
        return [weakref.ref(each) for each in (model, *model.modules(), *model.parameters())]

    def check():
        references = fold()
        gc.collect()
        gc.collect()
        return [type(each()).__name__ for each in references if each() is not None]

    assert ranks.run(2, check) == [[], []]
