"""The rest of Lightning under tensor parallelism."""

import copy
import pickle
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelPruning, ModelSummary, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

from lightning_memopt import MemOptError
from tests.support.device import DEVICE
from tests.support.models import WITHOUT_DROPOUT, Task, attending, tokens
from tests.support.training import (
    WeightAveraging,
    assert_like_one_process,
    fit,
    loader,
    make_trainer,
    needs_weight_averaging,
    outcome,
    planned,
    tensor_parallel,
    world,
)

STAGES = pytest.mark.parametrize("stage", [0, 1])


class Logging(Task):
    def __init__(self):
        super().__init__(attending())
        self.net.blocks[0].out.requires_grad_(False)
        self.samples = SumMetric()
        self.norms = []

    def on_before_optimizer_step(self, optimizer):
        strategy, gradients = self.trainer.strategy, [p.grad for p in self.parameters() if p.grad is not None]
        self.norms.append(getattr(strategy, "grad_norm", lambda: torch.nn.utils.get_total_norm(gradients))().item())

    def validation_step(self, batch, batch_idx):
        rows = batch["labels"]
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(rows))
        self.log("sum", rows.float().sum(), sync_dist=True, reduce_fx="sum")
        self.log("gathered", self.all_gather(rows).float().sum(), batch_size=1)
        self.samples.update(len(rows))
        self.log("samples", self.samples)


@STAGES
def test_norms_clipping_accumulation_and_metrics_are_those_of_one_process(ranks, stage):
    def train(strategy):
        stop = EarlyStopping("loss", stopping_threshold=100, check_finite=False)
        settings = {"gradient_clip_val": 0.2, "accumulate_grad_batches": 3, "max_epochs": 5, "callbacks": [stop]}
        run = fit(Logging, strategy, validation=tokens(seed=1), **settings)
        return outcome(run), run.model.norms, dict(run.trainer.callback_metrics), run

    _, norms, metrics, expected = train("auto")
    results = ranks.run(4, lambda: train(planned(stage))[:3])
    assert len(norms) == 2 and min(norms) > 0.2 and metrics["samples"] == 16
    assert_like_one_process([result[0] for result in results], expected)
    for result in results:
        torch.testing.assert_close(result[1:], (norms, metrics), rtol=1e-5, atol=0)


class Overflowing(Task):
    def __init__(self):
        super().__init__(attending())

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and self.trainer.global_rank == self.trainer.world_size - 1:
            self.hook = self.net.blocks[0].qkv.bias.register_hook(lambda gradient: gradient * torch.inf)
        elif hasattr(self, "hook"):
            self.hook.remove()


@STAGES
def test_an_overflow_in_one_part_skips_the_step_everywhere(ranks, stage):
    def train(strategy):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=64)
        run = fit(Overflowing, strategy, plugins=[MixedPrecision("16-mixed", DEVICE, scaler)])
        return scaler.get_scale(), run.model.state_dict()

    expected = train("auto")
    for scale, weights in ranks.run(2, lambda: train(planned(stage))):
        assert scale == expected[0] == 32
        torch.testing.assert_close(weights, expected[1], rtol=0, atol=2e-3)


@STAGES
def test_the_model_comes_back_as_it_was_and_runs_again(ranks, stage):
    def describe(model):
        modules = {name: (id(module), set(vars(module)), repr(module)) for name, module in model.net.named_modules()}
        return modules, {
            name: (id(weight), weight.shape, dict(vars(weight))) for name, weight in model.named_parameters()
        }

    def use(make_strategy):
        torch.manual_seed(0)
        model = Task(WITHOUT_DROPOUT["gpt2"]())
        kept = model.loss(tokens()[0])  # with its graph, which knows the whole shapes
        before = describe(model)
        trainer = fit(lambda: model, make_strategy()).trainer
        assert describe(model) == before and kept.requires_grad
        model.loss(tokens()[0]).backward()
        model.zero_grad()
        predictions = trainer.predict(model, loader(tokens(), trainer))
        run = fit(lambda: model, make_strategy())
        return outcome(run), predictions, model.net.generate(tokens()[0]["input_ids"], max_new_tokens=3), run

    _, predictions, generated, expected = use(lambda: "auto")
    results = ranks.run(2, lambda: use(lambda: tensor_parallel(stage))[:3])
    assert_like_one_process([result[0] for result in results], expected)
    for result in results:
        torch.testing.assert_close(result[1:], (predictions, generated))


class Editing(Task):
    def __init__(self):
        super().__init__(attending())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.world_size == 1:
            return self.edit()
        with pytest.raises(MemOptError, match="gathered_weights"):
            copy.deepcopy(self.net)
        with self.trainer.strategy.gathered_weights():
            self.edit()
            for twin in (copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net))):
                if self.global_rank == 0:
                    assert twin(**batch) == self.net(**self.trainer.strategy.batch_to_device(batch))

    def edit(self):
        self.net.blocks[0].qkv.weight.data[5:40] *= 0.9


@STAGES
@needs_weight_averaging
def test_gathered_weights_averaging_and_the_summary(ranks, stage):
    class Counting(ModelSummary):
        def summarize(self, summary_data, total_parameters, *args, **kwargs):
            self.total = total_parameters

    def train(strategy):
        summary = Counting()
        run = fit(
            Editing, strategy, validation=tokens(), callbacks=[WeightAveraging(), summary], enable_model_summary=True
        )
        return outcome(run), getattr(summary, "total", None), run

    _, total, expected = train("auto")
    results = ranks.run(4, lambda: train(planned(stage))[:2])
    assert_like_one_process([result[0] for result in results], expected)
    assert results[0][1] == total


# Data


class Seeing(Task):
    def __init__(self):
        super().__init__(attending())
        self.seen = []

    def loss(self, batch):
        self.seen.append(batch.pop("tag").tolist())
        return super().loss(batch)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        row = torch.randint(3, 50, (4,))
        return {"input_ids": row, "labels": row, "tag": torch.tensor([index, *row])}


def batches_seen(data, **settings):
    L.seed_everything(0, workers=True, verbose=False)
    model = Seeing()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(planned(), **settings).fit(model, data)
    return model.seen, [str(warning.message) for warning in caught if "tensor-parallel" in str(warning.message)]


def test_a_group_loads_the_same_batches_and_the_groups_cover_the_data(ranks):
    data = DataLoader(Augmented(), batch_size=2, num_workers=1, multiprocessing_context="fork")
    results = ranks.run(4, batches_seen, data, use_distributed_sampler=True)
    seen = [batches for batches, _ in results]
    assert seen[0] == seen[1] and seen[2] == seen[3] and not results[0][1]
    assert sorted(row[0] for batch in seen[0] + seen[2] for row in batch) == list(range(8))


def test_batches_that_differ_within_a_group_become_the_firsts_with_a_warning(ranks):
    def train():
        return batches_seen(DataLoader([batch | {"tag": torch.tensor(world()[0])} for batch in tokens()], None))

    results = ranks.run(4, train)
    assert [seen for seen, _ in results] == [[0] * 4, [0] * 4, [2] * 4, [2] * 4]
    assert "distributed_sampler_kwargs" in results[0][1][0]


def test_a_sampler_over_all_ranks_is_refused(ranks):
    def train():
        with pytest.raises(MemOptError, match=r"only 1 are data-parallel.*distributed_sampler_kwargs"):
            batches_seen(DataLoader(Augmented(), sampler=DistributedSampler(Augmented())))

    ranks.run(2, train)


def test_an_exception_on_one_rank_ends_all_and_the_parts_are_not_taken_for_a_model(ranks):
    class Failing(Task):
        def loss(self, batch):
            if self.global_rank == 1 and self.global_step == 1:
                raise KeyError("only here")
            return super().loss(batch)

    def train():
        model = Failing(attending())
        with pytest.raises(KeyError, match="only here"):
            fit(lambda: model, planned())
        return model.net

    parts = ranks.run(2, train)

    def again():
        with pytest.raises(MemOptError, match="split already"):
            fit(lambda: parts[world()[0]], planned())

    ranks.run(2, again)


def test_pruning_and_swa_are_refused(ranks):
    def train():
        for callback in (ModelPruning("l1_unstructured"), StochasticWeightAveraging(0.1)):
            with pytest.raises(MemOptError, match=f"tensor_parallel=2 cannot run {type(callback).__name__}"):
                fit(attending, planned(0), callbacks=[callback])

    ranks.run(2, train)
