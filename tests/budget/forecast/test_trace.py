"""What a trace predicts, against what PyTorch really saves and allocates."""

import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from lightning_memopt import MemOptStrategy
from lightning_memopt.autograd.saved_tensors import SavedBytes
from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.budget.forecast import dry_run as dry_run_module
from lightning_memopt.budget.forecast.reduction import profile_of
from lightning_memopt.budget.lightning import hardware_for
from lightning_memopt.budget.plan import Hardware, Plan, Sharding
from lightning_memopt.errors import PlanningError
from tests.support.models import VOCABULARY, WIDTH, ZOO, Stack, Task, gpt2, llama, tokens
from tests.support.planning import predictor_of, rehearsal_of
from tests.support.training import fit, make_trainer, on_runtime

PLAIN = Hardware("cpu", "torch", chunked_loss=False, is_plain=True)
[BATCH] = tokens([(4, 32)])


def allocated_at_most(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


class Recurrent(Stack):
    def __init__(self):
        super().__init__([torch.nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)])

    def body(self, x):
        return self.blocks[0](x)[0]


@pytest.mark.parametrize("name", ["gpt2", "llama", "bart", "vit", "lstm"])
def test_the_peak_of_a_plain_step_is_the_allocators(name):
    build, data = ZOO.get(name, (Recurrent, tokens))
    [batch] = data([(16, 32)]) if data is tokens else data(1, 128)
    model = Task(build().train())
    dry_run = rehearsal_of(model, PLAIN)
    traced = dry_run.profile(batch)
    curve = traced.step[None].curve + traced.gradients + sum(costs["off"].curve for costs in traced.blocks.values())
    predicted = curve.sum(0).max() - sum(tensor.nbytes for tensor in {*batch.values()})
    assert 0.95 < predicted / allocated_at_most(lambda: model.loss(batch).backward()) < 1.2


def test_operations_are_those_that_pytorch_counts(monkeypatch):
    traces = []
    monkeypatch.setattr(
        dry_run_module, "profile_of", lambda trace, *rest: traces.append(trace) or profile_of(trace, *rest)
    )
    model = Task(Stack())
    rehearsal_of(model, PLAIN).profile(BATCH)
    with FlopCounterMode(display=False) as counter:
        model.loss(BATCH).backward()
    assert sum(operation.flops for operation in traces[0].operations) == counter.get_total_flops()


@pytest.mark.slow
@pytest.mark.parametrize(("build", "mode"), [(gpt2, "selective"), (llama, "selective"), (gpt2, "off")])
@pytest.mark.cpu
@pytest.mark.exhaustive_but("gpt2-selective")
def test_what_a_block_keeps_is_what_the_engine_saves(build, mode):
    saved = []

    class Watched(Task):
        def on_train_start(self):
            block = list(find_blocks(self).values())[-1]
            watcher = SavedBytes(self.parameters())
            block.register_forward_pre_hook(lambda *_: watcher.__enter__())
            block.register_forward_hook(lambda *_: watcher.__exit__() or saved.append(watcher.total))

    fit(lambda: Watched(build().train()), on_runtime(recompute=mode), [BATCH])
    costs = list(predictor_of(build, BATCH, Hardware("cpu", "ort")).profile.blocks.values())[-1]
    assert costs[mode].kept == pytest.approx(saved[0], rel=0.1)


@pytest.mark.parametrize("build", [gpt2, llama])
def test_each_mode_trades_time_for_memory_on_a_gpu_that_is_not_here(build):
    predictor = predictor_of(build, BATCH, Hardware("cuda", "ort", "bf16-mixed"))
    plans = [Plan(dict.fromkeys(predictor.profile.blocks, mode)) for mode in ("off", "selective", "layer")]
    plans.append(replace(plans[-1], offloaded=1 << 30))
    peaks, seconds = [predictor.peak(plan).total for plan in plans], [predictor.seconds(plan) for plan in plans]
    assert peaks == sorted(set(peaks), reverse=True)
    assert seconds == sorted(set(seconds))


@pytest.mark.exhaustive
def test_cast_weights_outlive_their_block_only_where_the_precision_plugin_caches_them():
    def peak(cache_enabled, **options):
        class Mixed(MixedPrecision):
            def autocast_context_manager(self):
                return torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled)

        strategy = MemOptStrategy(engine="torch", **options)
        trainer = make_trainer(strategy, plugins=[Mixed("bf16-mixed", "cpu")])
        hardware = replace(hardware_for(trainer, strategy._options), ranks=64)  # so that little else is on a rank
        predictor = predictor_of(lambda: gpt2(24), BATCH, hardware)
        return predictor.peak(Plan(dict.fromkeys(predictor.profile.blocks, "layer"), sharding=Sharding(3))).total

    assert peak(True) > peak(False) == peak(True, zero_stage=3)


def test_smaller_pieces_of_the_loss_take_less_memory_and_more_time():
    sizes = {"vocab_size": 4096, "hidden_size": 768, "intermediate_size": 8, "num_key_value_heads": 4}
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    step = predictor_of(lambda: LlamaForCausalLM(config), tokens([(4, 128)])[0], Hardware("cpu", "torch")).profile.step
    assert list(step) == [None, 128, 64]
    assert (step[None].curve - step[64].curve).max() == (256 - 64) * 4096 * 4
    assert step[None].seconds < step[128].seconds < step[64].seconds


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        (lambda model: torch.optim.SGD(model.parameters(), 0.1), 0),
        (lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 1),
        (lambda model: torch.optim.Adam(model.parameters(), amsgrad=True), 3),
        (lambda model: torch.optim.Adafactor(model.parameters()), 0.013),
    ],
)
def test_the_optimizers_state_is_found_by_trial(optimizer, state):
    assert rehearsal_of(Task(Stack(), optimizer), PLAIN).state.update.state == pytest.approx(state, abs=0.001)


class Busy(Task):
    """Does in its step what people do."""

    def __init__(self):
        super().__init__(Stack())
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.generator, self.lock, self.features = np.random.default_rng(0), threading.Lock(), {}
        self.net.blocks[0].register_forward_hook(lambda _, args, output: self.features.update(first=output))

    def training_step(self, batch, batch_idx):
        with self.lock:
            self.seen += len(batch["labels"])
        self.noise = random.random() + np.random.rand() + self.generator.random() + torch.rand(()).item()
        batch["labels"][:, 0] = 0
        logits = self.net.head(self.net.body(self.net.embed(batch["input_ids"])))
        sure = logits.amax(-1) > 0
        loss = F.cross_entropy(logits[sure], batch["labels"][sure]) + self.features["first"].mean()
        assert torch.isfinite(loss)
        self.accuracy(logits.argmax(-1), batch["labels"])
        self.log("loss", self.all_gather(loss).mean())
        self.trainer.save_checkpoint("never.ckpt")
        self.losses.append(loss.detach().cpu().numpy())
        print(f"{loss.item():.2f}")
        return {"loss": loss}


def test_a_trace_leaves_no_mark(capsys):
    def streams():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, [batch] = Busy(), tokens([(4, 8)])
    dry_run = rehearsal_of(model, Hardware("cpu", "ort"))
    before, weights, labels = streams(), list(model.parameters()), batch["labels"].clone()
    assert dry_run.profile(batch).gradients.sum(0).max() == sum(weight.nbytes for weight in weights)
    assert streams() == before
    assert model.generator.random() == np.random.default_rng(0).random()
    assert torch.equal(batch["labels"], labels)
    assert (model.seen, model.losses, model.features, model.accuracy.update_count) == (0, [], {}, 0)
    assert not hasattr(model, "noise")
    assert all(now is then and now.grad is None for now, then in zip(model.parameters(), weights, strict=True))
    assert capsys.readouterr().out == ""


def test_the_models_own_checkpointing_is_followed():
    def checkpointed():
        model = gpt2(6)
        model.gradient_checkpointing_enable()
        return model

    own, without = (predictor_of(build, BATCH, Hardware("cpu", "ort")) for build in (checkpointed, lambda: gpt2(6)))
    plan = Plan(dict.fromkeys(own.profile.blocks, "off"))
    assert own.peak(plan).activations < 0.5 * without.peak(plan).activations


def test_a_step_that_reads_a_second_loader_loses_no_batch():
    class TwoSources(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.loss(next(self.others["second"]))

    model = TwoSources(Stack())
    model.others = {"second": iter(DataLoader(tokens()[:1], batch_size=None))}
    with pytest.raises(PlanningError, match="an iterator that cannot be copied"):
        rehearsal_of(model, PLAIN).profile(BATCH)
    assert len(list(model.others["second"])) == 1
