"""Code that touches sharded weights gets what it would under `ddp`, or an error at once. It never gets a shard."""

import copy
import io
import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_memopt import MemOptError
from tests.support.models import Stack, Task, attending, tokens
from tests.support.training import fit, plain, planned, zero

STRATEGIES = {
    "torch": lambda **options: zero(3, zero_backend="torch", **options),
    "deepspeed": lambda **options: zero(3, zero_backend="deepspeed", **options),
    "tensor parallel": lambda **options: planned(1, **options),
    "tensor parallel, torch": lambda **options: planned(1, zero_backend="torch", **options),
}
SHARDED = pytest.mark.parametrize("kind", STRATEGIES)
BATCHES = tokens()[:3]


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Touching(Task):
    def __init__(self):
        super().__init__(attending())
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(sum(weight.norm() for weight in self.parameters()).item())
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        weight, optimizer = self.net.blocks[0].qkv.weight, self.trainer.optimizers[0]
        self.seen += [list(weight.shape), weight.numel(), weight[1].tolist(), weight.detach().cpu().numpy().std()]
        self.seen += [
            pickled(self.state_dict()),
            copy.deepcopy(weight).data,
            nn.utils.parameters_to_vector(self.parameters()).data,
        ]
        self.seen += [pickled(optimizer.state_dict())["state"], optimizer.state[weight]["exp_avg"].T[2].tolist()]
        with torch.no_grad():
            weight.clamp_(-0.2, 0.2)
            weight.data[2:5, 1] = 0.5
            weight.sub_(optimizer.state[weight]["exp_avg"], alpha=0.1)
            self.net.blocks[1].out.weight.data.t()[3].zero_()
            self.net.blocks[1].out.bias.data = torch.full_like(self.net.blocks[1].out.bias, 0.1)
            self.net.blocks[0].out.load_state_dict({"weight": torch.eye(16, 24), "bias": torch.zeros(16)})
            optimizer.state[weight]["exp_avg_sq"].mul_(2)
        if self.global_step == 2:
            optimizer.state.clear()


@pytest.mark.parametrize("kind", [*STRATEGIES, "deepspeed, stage 2"])
def test_reading_writing_and_pickling_weights_and_state_on_all_ranks(ranks, kind):
    def run(strategy):
        model = fit(Touching, strategy, BATCHES).model
        return model.seen, model.state_dict()

    expected = run("auto")
    for outcome in ranks.run(2, lambda: run(STRATEGIES.get(kind, lambda: zero(2))())):
        torch.testing.assert_close(outcome, expected, rtol=1e-4, atol=1e-5, check_device=False)


ALONE = {
    "read": lambda model: model.net.blocks[0].qkv.weight.norm().item(),
    "pickle": lambda model: pickled(model.state_dict()),
    "safetensors": lambda model: save_file(model.net.blocks.state_dict(), "alone.safetensors"),
    "state": lambda model: pickled(model.trainer.optimizers[0].state_dict()),
    "save": lambda model: model.trainer.save_checkpoint("alone.ckpt"),
    "forward": lambda model: model.net.blocks[0](torch.ones(1, 2, 16, device=model.device)),
}


@pytest.mark.parametrize(
    ("kind", "cases"),
    [("torch", ALONE), ("deepspeed", ["read", "forward"]), ("tensor parallel", ["pickle", "forward"])],
)
def test_one_rank_alone_gets_an_error_at_once_and_can_go_on(ranks, kind, cases):
    class Lonely(Task):
        def on_train_epoch_end(self):
            for case in cases:
                if self.global_rank == 0:
                    start = time.monotonic()
                    with pytest.raises(MemOptError, match=r"gathered_weights|is_global_zero"):
                        ALONE[case](self)
                    assert time.monotonic() - start < 60  # the time-out is far longer
                torch.distributed.barrier()

    def check():
        assert fit(lambda: Lonely(attending()), STRATEGIES[kind](), BATCHES).trainer.global_step == 3

    ranks.run(2, check)


def test_a_rank_that_is_only_late_is_waited_for(ranks):
    class Late(Task):
        def on_train_epoch_end(self):
            for _ in range(3 * (self.global_rank > 1)):  # so one tensor-parallel group has begun more collectives
                self.net.blocks[0](torch.ones(1, 2, 16, device=self.device))
            time.sleep(2.5 * (self.global_rank > 1))
            self.norm = self.net.blocks[0].qkv.weight.norm().item()

    def run(strategy):
        return fit(lambda: Late(attending()), strategy, BATCHES, gradient_clip_val=0.1).model.norm

    assert ranks.run(4, lambda: run(planned(1, zero_backend="torch"))) == pytest.approx([run("auto")] * 4, rel=1e-5)


class Exporting(Task):
    """Holds its network among its hyper-parameters, and exports from rank 0 alone."""

    def __init__(self, net):
        super().__init__(net)
        self.save_hyperparameters(logger=False)

    def on_train_start(self):
        self.first = {name: value.clone() for name, value in self.net.blocks.state_dict().items()}

    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            checkpoint["norm"] = self.net.blocks[0].qkv.weight.norm().item()

    def on_train_end(self):
        if self.trainer.is_global_zero:
            save_file({name: value.cpu() for name, value in self.net.blocks.state_dict().items()}, "last.safetensors")
            torch.save(self.first, "first.pt")


@SHARDED
def test_one_rank_alone_is_served_at_a_save_and_when_training_ends(ranks, kind, tmp_path):
    def run(strategy):
        saving = ModelCheckpoint(tmp_path, "saved", enable_version_counter=False)
        fit(lambda: Exporting(attending()), strategy, BATCHES, callbacks=[saving], enable_checkpointing=True)

    def written():
        saved = torch.load(tmp_path / "saved.ckpt", weights_only=False)
        net = saved["hyper_parameters"]["net"]
        return (
            saved["norm"],
            saved["state_dict"],
            net.state_dict(),
            load_file("last.safetensors"),
            torch.load("first.pt"),
        )

    run("auto")
    expected = copy.deepcopy(written())
    ranks.run(2, lambda: run(STRATEGIES[kind]()))
    torch.testing.assert_close(written(), expected, rtol=1e-4, atol=1e-5, check_device=False)


def test_weights_that_do_not_fit_are_served_from_files(ranks, tmp_path):
    class Tight(Exporting):
        def on_train_start(self):
            self.trainer.strategy._run.session.budget = 1
            super().on_train_start()

    ranks.run(2, lambda: fit(lambda: Tight(attending()), STRATEGIES["torch"](), BATCHES) and None)
    expected = fit(attending, "auto", BATCHES).model.net.blocks.state_dict()
    torch.testing.assert_close(load_file("last.safetensors"), expected, rtol=1e-4, atol=1e-5)


def test_a_sharded_tensor_assigned_to_the_data_of_a_full_weight_is_named(ranks):
    class Swapping(Task):
        def on_train_batch_end(self, *_):
            self.net.head.weight.data = self.trainer.optimizers[0].state[self.net.head.weight]["exp_avg"]

    def check():
        with pytest.raises(MemOptError, match=r"net\.head\.weight.*copy_"):
            fit(lambda: Swapping(Stack()), zero(1, zero_backend="torch"), BATCHES)

    ranks.run(2, check)


def test_a_backward_of_the_users_is_refused_by_deepspeeds_stage_2(on_deepspeed):
    class Probing(Task):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            return super().training_step(batch, batch_idx)

    with pytest.raises(MemOptError, match=r"`backward\(\)` of your own.*zero_backend"):
        fit(lambda: Probing(Stack()), zero(2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torch", "deepspeed"])
@pytest.mark.exhaustive
def test_a_network_under_the_users_own_compile(ranks, kind):
    def build():
        return torch.compile(Stack(), backend="aot_eager")

    def check():
        ours, theirs = (
            fit(build, each, BATCHES, validation=BATCHES[:1]).model for each in (STRATEGIES[kind](), plain())
        )
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)

    ranks.run(2, check)
