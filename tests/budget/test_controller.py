"""What `memory_budget` chooses in a real fit, against plain Lightning. `test_budget_holds.py` measures the peaks."""

import contextlib
import copy
import re
from functools import partial
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_memopt import MemOptStrategy
from lightning_memopt.budget import baseline, controller, enforcement, measured, meter, prediction, sharding, verdict
from lightning_memopt.budget.cost import deepspeed_zero as deepspeed_cost
from lightning_memopt.budget.cost import torch_zero as torch_cost
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.device import watch
from lightning_memopt.errors import PlanningError
from tests.support.device import AMPLE, DEVICE
from tests.support.models import VOCABULARY, Attending, Residual, Stack, Task, attending, gpt2, tokens
from tests.support.optimizers import Lamb, Normalizing
from tests.support.training import (
    assert_same_training,
    fit,
    fit_like_plain,
    make_trainer,
    plain,
    world,
)

KIB = 1 << 10
LONG = ((8, 64),) * 3
WHOLE = {"chunked_loss": False}  # on a GPU, smaller chunks would make room before any recompute


def tensors_only():
    """A tiny model's tensors would vanish beside the process, so the budget counts only them.

    As on a CPU it offloads only if it is given a folder. On a GPU it would otherwise seldom recompute.
    """
    patch = pytest.MonkeyPatch()
    patch.setattr(Hardware, "can_offload", property(lambda hardware: hardware.disk))
    patch.setitem(prediction._OVERHEADS, DEVICE, prediction._Overheads(0, 0, 0, 0, (0, 0)))
    for cost in (deepspeed_cost, torch_cost):
        patch.setattr(cost, "_IMPORT", 0)
    patch.setattr(prediction, "_WANDERING", 0)
    patch.setattr(prediction, "_GAPS_IN_STATE", 0)
    patch.setattr(baseline.Baseline, "_beyond_state", lambda self, planned: 0)
    for module, name in ((controller, "_STILL_TO_COME"), (verdict, "JITTER")):
        patch.setattr(module, name, 0)
    patch.setattr(enforcement, "_NEAR_MISS", 0)
    for module, name in ((meter, "_NEGLIGIBLE"), (meter, "MAY_KEEP"), (verdict, "MAY_KEEP")):
        patch.setattr(module, name, 0)
    patch.setattr(measured, "_UNSEEN", 0)
    patch.setattr(watch, "device_of", lambda device: SimpleNamespace(in_use=int, peak=int, is_host=False))
    patch.setattr(controller, "GpuWatch", watch.MemoryWatch)
    return patch


@pytest.fixture
def small():
    patch = tensors_only()
    yield
    patch.undo()


def on_ranks(function, *args):
    patch = tensors_only()
    try:
        return function(*args)
    finally:
        patch.undo()


def budget(count, **options):
    return MemOptStrategy(**{"memory_budget": count, "engine": "torch"} | options)


def modes(run):
    return [layer.recompute for layer in run.report.layers]


def peak_with(build, batches, **options):
    return fit(build, budget("1GiB", **options), batches[:1]).report.predicted_peak


def dropping():
    return Stack([Residual(0.3) for _ in range(4)])


@pytest.mark.slow
@pytest.mark.engine("ort")
@pytest.mark.exhaustive
def test_blocks_get_modes_of_their_own_and_learn_the_same(small):
    build, batches = partial(gpt2, 4), tokens(LONG)
    ends = [peak_with(build, batches, recompute=mode) for mode in ("layer", "off")]
    run = fit_like_plain(build, budget(0.8 * ends[0] + 0.03 * ends[1], engine="ort", strict=True), batches)
    assert modes(run)[0] == "layer" != modes(run)[-1]
    assert run.report.compilations == len(set(modes(run)))
    assert run.report.predicted_peak <= run.report.memory_budget
    assert run.notices == []


def test_a_larger_batch_brings_more_recompute(small):
    seen = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            seen.append([layer.recompute for layer in trainer.strategy.report().layers].count("off"))

    batches = tokens([(4, 64), (2, 64), (8, 64), (4, 64)])
    expected = fit(dropping, plain(), batches)
    run = fit(dropping, budget(peak_with(dropping, batches, **WHOLE) * 1.4, **WHOLE), batches, callbacks=[Watch()])
    assert_same_training(run, expected)
    assert seen[0] == seen[1] == seen[3] == 4 > seen[2]


def test_when_nothing_fits_the_error_names_a_budget_and_a_batch_that_do(small):
    batches = tokens([(64, 64)] * 2)
    with pytest.raises(PlanningError, match=r"At its peak: activations \d") as caught:
        fit(dropping, budget("1MiB"), batches)
    smallest = re.search(r'fits is memory_budget="(.*?)"', str(caught.value))[1]
    size, accumulate = map(int, re.search(r"batch size of (\d+) .*batches=(\d+)", str(caught.value)).groups())
    assert size * accumulate == 64
    assert fit(dropping, budget(smallest), batches).model.losses
    assert fit(dropping, budget("1MiB"), tokens([(size, 64)]), accumulate_grad_batches=accumulate).model.losses
    with pytest.raises(PlanningError):
        fit(dropping, budget("1MiB"), tokens([(2 * size, 64)]), accumulate_grad_batches=accumulate // 2)


def test_the_plan_replaces_the_models_own_checkpointing():
    net, calls = gpt2(), []
    net.gradient_checkpointing_enable()
    net.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    run = fit(net.train, budget(AMPLE), tokens()[:1])
    assert (modes(run), len(calls)) == (["off"] * 2, 1)  # no replay


def test_the_process_itself_counts():
    with pytest.raises(PlanningError, match=r"(?s)At its peak: other .*No smaller batch would fit"):
        fit(Stack, budget("50MiB"))


def test_a_step_with_torch_func_gets_no_saved_tensor_hooks():
    class Penalized(Task):
        def loss(self, batch):
            return super().loss(batch) + torch.func.grad(lambda x: x.sin().sum())(self.net.head.bias).sum()

    fit_like_plain(lambda: Penalized(Stack()), budget(AMPLE, offload_path="disk", zero_stage=0))


def test_unfreezing_brings_a_new_plan(small):
    class Thawing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.requires_grad_(batch_idx > 1).head.requires_grad_()
            if isinstance(self.trainer.strategy, MemOptStrategy) and batch_idx == 2:
                self.while_frozen = {layer.recompute for layer in self.trainer.strategy.report().layers}

    batches = tokens(LONG + LONG[:1])
    run = fit_like_plain(lambda: Thawing(dropping()), budget(0.7 * peak_with(dropping, batches)), batches)
    assert run.model.while_frozen == {"off"} != set(modes(run))


@pytest.mark.exhaustive
def test_a_validation_that_cannot_fit_is_refused_before_the_first_update(small):
    settings = {"validation": tokens([(256, 64)]), "num_sanity_val_steps": 1}
    limit, model = peak_with(dropping, tokens()), Task(dropping())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PlanningError, match="That is for `validation_step`") as caught:
        fit(lambda: model, budget(limit), **settings)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    fit_like_plain(dropping, budget(re.search(r'fits is memory_budget="(.*?)"', str(caught.value))[1]), **settings)


def test_manual_optimization_with_two_optimizers(small):
    class Manual(Task):
        def __init__(self):
            super().__init__(dropping())
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.losses.append((loss := self.loss(batch)).item())
                assert isinstance(optimizer, torch.optim.Optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net.blocks, self.net.head)]

    batches = tokens(LONG)
    run = fit_like_plain(Manual, budget(0.8 * peak_with(Manual, batches, **WHOLE), **WHOLE), batches)
    assert run.notices == []
    assert set(modes(run)) != {"off"}


@pytest.mark.exhaustive
def test_smaller_pieces_of_the_loss_are_the_last_resort(small):
    def build():
        net = Stack()
        net.head = nn.Linear(16, 4096)
        return net

    batches = tokens(LONG)
    limit = peak_with(build, batches, recompute="layer") - 512 * KIB
    run = fit_like_plain(build, budget(limit), batches)
    assert (run.report.chunked_loss, run.report.loss_rows) == (True, 64)


def wide():
    """Its weights take more than its activations."""
    return Stack([Residual(0.2, 64) for _ in range(12)], width=64)


class Shuffled(Task):
    """Every random stream that a look at the data could disturb."""

    def __init__(self):
        super().__init__(wide())
        self.generator = torch.Generator().manual_seed(world()[0])

    def train_dataloader(self):
        order = torch.randperm(12, generator=self.generator).tolist()
        return DataLoader(Augmented(order), batch_size=3, shuffle=True)


class Augmented:
    def __init__(self, order):
        self.order, self.generator = order, np.random.default_rng(0)

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        ids = torch.randint(20, (4,)) + self.order[index] + int(self.generator.integers(20))
        return {"input_ids": ids, "labels": ids}


def fit_own_data(strategy, ckpt_path=None, **settings):
    torch.manual_seed(0)
    model, trainer = Shuffled(), make_trainer(strategy, **settings)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model, trainer


def chooses_zero(path):
    expected, _ = fit_own_data(plain())
    stages, limit = [], "1GiB"
    for _ in range(2):
        model, trainer = fit_own_data(budget(limit))
        assert model.losses == pytest.approx(expected.losses, rel=1e-6)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
        stages.append((report := trainer.strategy.report()).zero_stage)
        last, limit = limit, 0.75 * report.predicted_peak
    trainer.save_checkpoint(path)
    _, resumed = fit_own_data(budget(last), ckpt_path=path, max_epochs=2)
    return stages, resumed.strategy.report().zero_stage, resumed.global_step


@pytest.mark.slow
@pytest.mark.exhaustive
def test_zero_is_chosen_without_disturbing_the_data(ranks, tmp_path):
    first, second = ranks.run(2, on_ranks, chooses_zero, tmp_path / "last.ckpt")
    stages, resumed_stage, step = first
    assert first == second
    assert stages[0] == 0 < stages[1] == resumed_stage
    assert step == 8


def one_rank_gets_a_long_batch(options):
    batches = tokens([(8, 8), (8, 64 if world()[0] else 8)])
    limit = 0.7 * peak_with(dropping, tokens([(8, 64)]), **options)
    run = fit_like_plain(dropping, budget(limit, **options), batches)
    return modes(run), run.notices


@pytest.mark.parametrize(("stage", "backend"), [(0, None), (3, "torch"), (3, "deepspeed")])
@pytest.mark.exhaustive_but("3-torch")
def test_a_rank_plans_for_its_own_batch_unless_deepspeed_gathers_the_weights(ranks, stage, backend):
    short, long = ranks.run(2, on_ranks, one_rank_gets_a_long_batch, {"zero_stage": stage, "zero_backend": backend})
    assert set(long[0]) != {"off"}
    assert short[0] == (long[0] if backend == "deepspeed" else ["off"] * 4)
    assert short[1] == long[1] == []


def test_a_correction_on_one_rank_reaches_all(ranks):
    class Correcting(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if isinstance(trainer.strategy, MemOptStrategy) and (trainer.global_rank, trainer.global_step) == (1, 1):
                trainer.strategy._run.budgeting.history("training_step").tighten(0.5)

    def check():
        return modes(fit_like_plain(dropping, budget("1GiB", zero_stage=3), tokens(LONG), callbacks=[Correcting()]))

    first, second = ranks.run(2, on_ranks, check)
    assert first == second and set(first) != {"off"}


def refusal(build):
    with pytest.raises(PlanningError) as caught:
        fit(build, budget(0.2 * peak_with(wide, tokens())))
    return str(caught.value)


def with_unused_weight():
    net = wide()
    net.spare = nn.Linear(2, 2)
    return net


def stepped_by(kind):
    return lambda: Task(wide(), lambda model: kind(model.parameters()))


@pytest.mark.parametrize("build", [with_unused_weight, stepped_by(Lamb)], ids=["unused weight", "LAMB"])
def test_a_budget_shards_on_the_pytorch_backend_what_deepspeed_would_get_wrong(ranks, build):
    def check():
        strategy = budget(0.9 * peak_with(wide, tokens()))
        return fit_like_plain(build, strategy, oracle=plain(find_unused_parameters=True)).report

    for report in ranks.run(2, on_ranks, check):
        assert report.zero_stage and report.zero_backend == "torch"


def test_zero_is_not_chosen_for_an_optimizer_whose_state_it_cannot_shard(ranks):
    for message in ranks.run(2, on_ranks, refusal, stepped_by(Normalizing)):
        assert "were left out, as Normalizing does not update each weight on its own" in message


def split_in_two():
    options = {"tensor_parallel": 2, "tensor_parallel_plan": Attending.PLAN}
    batches = tokens(LONG)
    run = fit(attending, budget(0.75 * peak_with(attending, batches, **options), **options), batches)
    return run.model.losses, modes(run), run.notices


def test_under_tensor_parallelism(ranks):
    expected = fit(attending, plain(), tokens(LONG))
    for losses, chosen, notices in ranks.run(2, on_ranks, split_in_two):
        torch.testing.assert_close(losses, expected.model.losses)
        assert set(chosen) != {"off"}
        assert notices == []


def test_the_tuner_finds_the_largest_batch_that_fits(small):
    class Tunable(Task):
        batch_size, validation_step = 1, L.LightningModule.validation_step

        def train_dataloader(self):
            return DataLoader(tokens([(self.batch_size, 64)] * 1024), batch_size=None)

    def fits(rows):
        with contextlib.suppress(PlanningError):
            return fit(dropping, budget("1MiB"), tokens([(rows, 64)]))

    found = Tuner(make_trainer(budget("1MiB"))).scale_batch_size(Tunable(dropping()), init_val=8, steps_per_trial=1)
    assert fits(found) and not fits(2 * found)


def moves_up(accumulation, kind):
    def build():
        return Task(wide(), lambda model: kind(model.parameters(), 1e-3, eps=1e-3))

    batches, settings = tokens([(16, 64)] * 4), {"accumulate_grad_batches": accumulation, "gradient_clip_val": 0.1}
    with pytest.raises(PlanningError) as caught:
        fit(build, budget("1MiB", zero_stage=0), batches, **settings)
    limit = (int(re.search(r'fits is memory_budget="(\d+)MiB', str(caught.value))[1]) - 1) * KIB * KIB
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "_RESERVE", -1)  # as if the activations were next to nothing
        run = fit_like_plain(build, budget(limit), batches, **settings)
        run.trainer.save_checkpoint("moved.ckpt")
        resumed = fit(build, budget(limit), batches, ckpt_path="moved.ckpt", max_epochs=2, **settings)
    return [(each.report.zero_stage, len(each.report.budget_notes)) for each in (run, resumed)]


class OwnAdam(torch.optim.AdamW):
    """Is not PyTorch's own, so the move waits until it has made its first update."""


@pytest.mark.parametrize(("accumulation", "kind"), [(2, torch.optim.AdamW), (1, OwnAdam)])
@pytest.mark.exhaustive_but("2-AdamW")
def test_a_stage_that_proves_too_low_is_raised_and_a_resumed_run_starts_from_it(ranks, accumulation, kind):
    for (stage, moves), resumed in ranks.run(2, on_ranks, moves_up, accumulation, kind):
        assert stage and moves == 1 and resumed == (stage, 0)


@pytest.mark.parametrize("options", [{}, {"offload_path": "disk", "zero_stage": 0}], ids=["recompute", "offload"])
def test_a_block_that_cannot_be_sliced_gives_way_to_its_parts(small, options):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 1)
            self.message = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))
            self.update = nn.GRUCell(16, 16)

        def forward(self, input_ids, labels):
            nodes = self.embed(input_ids.flatten())
            for _ in range(8):
                nodes = self.update(self.message(nodes.roll(1, 0)), nodes)
                assert nodes.isfinite().all()
            return self.head(nodes).square().mean()

    batches = tokens([(16, 64)] * 2)
    run = fit_like_plain(Network, budget(peak_with(Network, batches) / 4, **options), batches)
    assert run.notices == []
    assert run.report.offloaded_activations if options else "net.message" in {each.name for each in run.report.layers}
