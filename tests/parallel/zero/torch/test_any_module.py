"""What DeepSpeed cannot train equals `ddp` on the PyTorch backend, at every stage."""

import copy
import gc
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn, get_ema_multi_avg_fn

from lightning_memopt.parallel.sharded_tensor import with_full_tensors
from lightning_memopt.parallel.zero.torch import backend
from tests.support.device import DEVICE, IS_EMULATED
from tests.support.models import WIDTH, ConvNet, Residual, Stack, Task, images, sgd, tokens
from tests.support.optimizers import Lamb, MuonWithAdamW, Normalizing
from tests.support.training import (
    WeightAveraging,
    assert_same_training,
    assert_same_weights,
    fit,
    held_elements,
    needs_weight_averaging,
    plain,
    world,
    zero,
)

BATCHES = tokens([(6, 8)] * 4)
LAYOUTS = ((1, None), (2, None), (3, None), (2, "optimizer"))


def on_torch(stage, offload=None, **settings):
    return zero(stage, zero_backend="torch", offload=offload, **settings)


def like_ddp(build, *, layouts=LAYOUTS, batches=BATCHES, options=None, settings=dict, tolerance=1e-5, expected=None):
    """`settings` makes the Trainer's anew for each run, since callbacks have state."""
    expected = expected or fit(build, plain(find_unused_parameters=True), batches, **settings())
    runs = [fit(build, on_torch(*layout, **options or {}), batches, **settings()) for layout in layouts]
    for layout, run in zip(layouts, runs, strict=True):
        try:
            assert_same_training(run, expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"at stage and offload {layout}: {error}") from None
    return runs


# Steps


class Gan(Task):
    def __init__(self, penalty=False):
        super().__init__(Stack())
        self.critic = nn.Sequential(Residual(), Residual(), nn.Linear(WIDTH, 1))
        self.automatic_optimization, self.penalty = False, penalty

    def training_step(self, batch, batch_idx):
        real = self.net.embed(batch["input_ids"]).detach().roll(1, -1)
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            fake = self.net.body(self.net.embed(batch["input_ids"]))
            loss = F.softplus(self.critic(fake)).mean() * (-1) ** index + F.softplus(-self.critic(real)).mean()
            if self.penalty and not index:
                [slope] = torch.autograd.grad(self.critic(real.requires_grad_()).sum(), real, create_graph=True)
                loss = loss + (slope.norm(dim=-1) - 1).square().mean()
            optimizer.zero_grad(set_to_none=bool(index))
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.losses.append(loss.item())

    def configure_optimizers(self):
        return [torch.optim.Adam(self.critic.parameters(), 0.01, eps=1e-3), sgd(self.net)]


class Adversarial(Task):
    """Perturbs the embedding by this rank's own gradient, from a backward pass that must not count."""

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.loss(batch).backward()
        shift = 0.1 * self.net.embed.weight.grad[batch["input_ids"]]
        self.zero_grad()
        loss = self.net.head(self.net.body(self.net.embed(batch["input_ids"]) + shift)).square().mean()
        self.losses.append(loss.item())
        return loss


class TwoPasses(Task):
    """Its own backward pass adds to the gradients of the earlier micro-batches."""

    def training_step(self, batch, batch_idx):
        (0.5 * self.loss(batch)).backward()
        return super().training_step(batch, batch_idx)


class Penalized(Task):
    def loss(self, batch):
        loss = super().loss(batch)
        [slope] = torch.autograd.grad(loss, self.net.blocks[1].up.weight, retain_graph=True)
        return loss * (1 + slope.norm()) + 0.01 * sum(weight.norm() for weight in self.parameters())


class Reaching(Stack):
    """Calls the inside of a block, and returns a view of another's weight."""

    def body(self, x):
        first = self.blocks[0]
        return self.blocks[1](first.down(first.up(x).tanh())) + self.blocks[2].up.weight[0]


class ByRank(Stack):
    def body(self, x):
        return self.blocks[2](self.blocks[world()[0] % 2](x)) if world()[0] < 2 else x


class Odd(Stack):
    """Has weights of three dtypes, a scalar, one that is not contiguous, and one with fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.gain, self.unused = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(5))
        self.turned = nn.Parameter(torch.eye(WIDTH).add(0.1).t())
        self.row = nn.Parameter(torch.ones(1, WIDTH, dtype=torch.float64))
        self.fixed = nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16), requires_grad=False)

    def body(self, x):
        return super().body(x @ self.turned * self.gain * self.row.float() * self.fixed)


def sparse():
    net = Stack()
    net.embed.sparse = True
    return Task(net, lambda model: torch.optim.SGD(model.parameters(), 0.1))


class Renormalizing(Residual):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


class Reusing(Residual):
    """Gives a weight new memory and an activation the old, as the allocator may by chance."""

    def forward(self, x):
        old, self.norm.weight.data = self.norm.weight.data, self.norm.weight.data.clone()
        return super().forward(x) * old.fill_(2)


STEPS = {
    "memory of a weight reused": (lambda: Stack([Reusing(), Reusing()]), {}),
    "gan": (Gan, {}),
    "gradient penalty": (partial(Gan, penalty=True), {}),
    "adversarial": (lambda: Adversarial(Stack()), {}),
    "two passes": (lambda: TwoPasses(Stack()), {"accumulate_grad_batches": 2}),
    "weights in the loss": (lambda: Penalized(Stack()), {}),
    "inside of blocks": (Reaching, {"validation": BATCHES[:1]}),
    "weights by rank": (ByRank, {"accumulate_grad_batches": 2}),
    "odd weights": (Odd, {"gradient_clip_val": 0.1}),
    "sparse": (sparse, {}),
    "written in the forward": (lambda: Stack([Renormalizing(), Renormalizing()]), {}),
    "float64": (Stack, {"precision": "64-true"}),
}


@pytest.mark.parametrize("case", STEPS)
@pytest.mark.exhaustive_but("memory of a weight reused", "adversarial", "odd weights", "written in the forward")
def test_steps(ranks, case):
    if case == "sparse" and DEVICE == "cuda":
        pytest.skip("NCCL has no sparse gradients")
    build, settings = STEPS[case]
    size = 3 if case in ("weights by rank", "odd weights") else 2  # two divide none of the other sizes either
    ranks.run(size, lambda: like_ddp(build, settings=lambda: settings) and None)


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.exhaustive_but("layer")
def test_a_gan_under_recompute_on_two_ranks(ranks, recompute):
    ranks.run(2, lambda: like_ddp(Gan, options={"recompute": recompute}) and None)


def test_channels_last(ranks):
    def build():
        return ConvNet().to(memory_format=torch.channels_last)

    ranks.run(2, lambda: like_ddp(build, batches=images()) and None)


def test_prefetching_as_on_a_gpu(ranks):
    def check():
        usual = backend.ShardedWeights
        backend.ShardedWeights = lambda *args, prefetches: usual(*args, prefetches=True)
        try:
            for build in (ByRank, Gan, lambda: Teaching("step"), lambda: Stack([Renormalizing(), Renormalizing()])):
                like_ddp(build, layouts=[(3, None)])
        finally:
            backend.ShardedWeights = usual

    ranks.run(2, check)


# Optimizers


class ScheduleFree(Task):
    def __init__(self):
        schedulefree = pytest.importorskip("schedulefree")
        super().__init__(Stack(), lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.01, eps=1e-3))

    def on_train_start(self):
        self.trainer.optimizers[0].train()

    def on_validation_start(self):
        self.trainer.optimizers[0].eval()

    on_validation_end, on_train_end = on_train_start, on_validation_start


def eight_bit():
    if IS_EMULATED:
        pytest.skip("needs the CUDA kernels of bitsandbytes, and the emulator cannot run them")
    bitsandbytes = pytest.importorskip("bitsandbytes")
    net = Stack([Residual(width=64) for _ in range(2)], width=64)
    return Task(net, lambda model: bitsandbytes.optim.Adam8bit(model.parameters(), 0.01, eps=1e-3))


def stepped_by(kind, **settings):
    return lambda: Task(Stack(), lambda model: kind(model.parameters(), **settings))


OPTIMIZERS = {
    "Muon with AdamW": lambda: MuonWithAdamW(Stack()),
    "Adafactor": stepped_by(torch.optim.Adafactor),
    "Adagrad": stepped_by(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "LAMB": stepped_by(Lamb),
    "schedule-free": ScheduleFree,
    "8-bit Adam": eight_bit,
}


def held_state(optimizers):
    values = (value for each in optimizers for entries in each.state.values() for value in entries.values())
    tensors = (value for value in values if isinstance(value, torch.Tensor) and value.ndim)
    return held_elements(tensors)


@pytest.mark.parametrize("case", OPTIMIZERS)
@pytest.mark.exhaustive_but("Adafactor")
def test_optimizers_learn_the_same_with_their_state_sharded_and_resume_on_other_ranks(ranks, case, tmp_path):
    # Muon rounds to 16 bits and 8-bit Adam to 8, so only the exact mean of two gradients gives the same steps.
    size, build = 2 if case in ("Muon with AdamW", "8-bit Adam") else 3, OPTIMIZERS[case]
    build()

    def check():
        settings = {"validation": BATCHES[:1], "max_epochs": 2}
        expected = fit(build, plain(), BATCHES, **settings)
        compared, layouts = partial(like_ddp, build, settings=lambda: settings, expected=expected), LAYOUTS
        if DEVICE == "cuda" and "Muon" in case:  # offloaded, it rounds to 16 bits as a CPU does
            *layouts, offloaded = LAYOUTS
            compared(layouts=[offloaded], tolerance=1e-3)
        for run in compared(layouts=layouts):
            assert run.notices == []
            assert held_state(run.trainer.optimizers) < 1.4 * held_state(expected.trainer.optimizers) / size
            for ours, theirs in zip(run.trainer.optimizers, expected.trainer.optimizers, strict=True):
                torch.testing.assert_close(
                    with_full_tensors(ours.state_dict()["state"]), theirs.state_dict()["state"], rtol=1e-4, atol=1e-5
                )
        for name, strategy in {
            "ddp": plain(),
            "file": on_torch(1),
            "shards": on_torch(3, sharded_checkpoints=True),
        }.items():
            fit(build, strategy, BATCHES, validation=BATCHES[:1]).trainer.save_checkpoint(tmp_path / f"{name}.ckpt")

    def resume():
        settings = {"validation": BATCHES[:1], "max_epochs": 2, "seed": 1}
        expected = fit(build, plain(), BATCHES, ckpt_path=tmp_path / "ddp.ckpt", **settings)
        for name, stage in (("file", 3), ("shards", 1)):
            run = fit(build, on_torch(stage), BATCHES, ckpt_path=tmp_path / f"{name}.ckpt", **settings)
            assert_same_weights(run.model, expected.model)

    ranks.run(size, check)
    ranks.run(2, resume)


@pytest.mark.parametrize("kind", [Normalizing, partial(torch.optim.LBFGS, lr=0.1, max_iter=2)], ids=["norm", "LBFGS"])
def test_an_optimizer_that_relates_its_weights_learns_the_same_and_is_named(ranks, kind):
    def check():
        same = [{key: value[:1].expand(6, -1) for key, value in batch.items()} for batch in BATCHES[:2]]
        runs = like_ddp(stepped_by(kind), layouts=LAYOUTS[:3], batches=same, tolerance=1e-4)
        return [(run.notices, run.report.zero_backend_reason) for run in runs]

    for [notice], reason in ranks.run(2, check)[0]:
        assert "does not update each weight on its own" in notice and "every rank runs all of its step" in reason


# Weights that come and go


class Thawing(Task):
    """`ddp` never averages a weight that was frozen when it began, so this freezes only after that."""

    def __init__(self):
        super().__init__(Stack(), lambda model: torch.optim.AdamW(model.net.blocks.parameters(), 0.01, eps=1e-3))

    def on_train_batch_start(self, batch, batch_idx):
        self.net.blocks[0].requires_grad_(batch_idx % 3 > 0)
        if batch_idx == 2:
            self.net.head.zero_grad()
            self.trainer.optimizers[0].add_param_group({"params": self.net.head.parameters(), "lr": 0.02})


def test_freezing_unfreezing_and_a_new_group(ranks):
    ranks.run(2, lambda: like_ddp(Thawing) and None)


class Finetuned(Task):
    def __init__(self):
        super().__init__(Stack(), lambda model: torch.optim.Adam(model.net.head.parameters(), 0.01, eps=1e-3))

    @property
    def backbone(self):
        return self.net.blocks


@pytest.mark.exhaustive
def test_backbone_finetuning_equals_one_process(ranks):
    def run(strategy):
        return fit(
            Finetuned, strategy, BATCHES, callbacks=[BackboneFinetuning(1, backbone_initial_ratio_lr=0.5)], max_epochs=3
        )

    for weights in ranks.run(3, lambda: [run(zero(stage)).model.state_dict() for stage in (1, 2, 3)]):
        torch.testing.assert_close(weights, [run("auto").model.state_dict()] * 3, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_weights_that_are_unfrozen_by_hand(ranks, stage):
    class Late(Task):
        def __init__(self):
            super().__init__(Stack())
            self.net.blocks[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net.blocks[0].requires_grad_(self.current_epoch > 0)

    def run(strategy):
        return fit(Late, strategy, BATCHES, max_epochs=2).model.state_dict()

    weights = ranks.run(2, lambda: run(zero(stage, recompute="layer")))[1]
    torch.testing.assert_close(weights, run("auto"), rtol=1e-4, atol=1e-5)


class Tunable(Task):
    def __init__(self):
        super().__init__(Stack(), lambda model: torch.optim.Adam(model.parameters(), model.lr, eps=1e-3))
        self.lr = 0.01


CALLBACKS = {
    "finder": lambda: LearningRateFinder(1e-4, 1e-1, 14, early_stop_threshold=None),
    "pruning": lambda: ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False),
    "SWA": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1),
}


@pytest.mark.parametrize("case", CALLBACKS)
@pytest.mark.exhaustive_but("pruning")
def test_lightnings_callbacks(ranks, case):
    def settings():
        return {"callbacks": [CALLBACKS[case]()], "max_epochs": 3}

    ranks.run(2, lambda: like_ddp(Tunable, layouts=LAYOUTS[:3], settings=settings) and None)


# Averages and teachers


class Teaching(Task):
    def __init__(self, where):
        super().__init__(Stack())
        self.teacher, self.where = copy.deepcopy(self.net).requires_grad_(False), where

    @torch.no_grad()
    def follow(self):
        teachers, students = list(self.teacher.parameters()), list(self.net.parameters())
        torch._foreach_mul_(teachers[::3], 0.8)
        torch._foreach_add_(teachers[::3], students[::3], alpha=0.2)
        for teacher, student in zip(teachers[1::3], students[1::3], strict=True):
            teacher.data = 0.8 * teacher.data + 0.2 * student.data
        for name in [name for name, _ in self.net.named_parameters()][2::3]:
            value = self.teacher.state_dict()[name]
            value.view(-1)[1:].copy_((0.2 * self.net.state_dict()[name] + 0.8 * value).flatten()[1:])

    def training_step(self, batch, batch_idx):
        if self.where == "step":
            self.follow()
        with torch.no_grad():
            target = self.teacher.body(self.teacher.embed(batch["input_ids"].flip(1)))
        loss = super().training_step(batch, batch_idx)
        return loss + F.mse_loss(self.net.body(self.net.embed(batch["input_ids"])), target)

    def on_train_batch_end(self, *_):
        if self.where == "hook":
            self.follow()


class Shadowing(Task):
    """Keeps its average in a dict, validates with it, and ends with it."""

    def on_train_start(self):
        self.shadow = {name: weight.data.clone() for name, weight in self.named_parameters()}

    def on_train_batch_end(self, *_):
        for name, weight in self.named_parameters():
            self.shadow[name] = 0.8 * self.shadow[name] + 0.2 * weight.data

    def on_validation_start(self):
        for name, weight in self.named_parameters():
            weight.data, self.shadow[name] = self.shadow[name], weight.data.clone()

    on_validation_end = on_train_end = on_validation_start


@pytest.mark.parametrize("backend_name", ["torch", "deepspeed"])
@pytest.mark.parametrize(
    "build",
    [partial(Teaching, "step"), partial(Teaching, "hook"), lambda: Shadowing(Stack())],
    ids=["step", "hook", "dict"],
)
@pytest.mark.exhaustive_but("step-deepspeed", "hook-torch")
def test_a_hand_written_average(ranks, build, backend_name):
    def check():
        expected = fit(build, plain(), BATCHES, validation=BATCHES[:1], max_epochs=2)
        run = fit(build, zero(3, zero_backend=backend_name), BATCHES, validation=BATCHES[:1], max_epochs=2)
        assert_same_training(run, expected)
        torch.testing.assert_close(
            *(getattr(each.model, "shadow", {}) for each in (run, expected)), rtol=1e-4, atol=1e-5
        )

    ranks.run(3, check)


@needs_weight_averaging
@pytest.mark.parametrize(
    "how", [{}, {"avg_fn": get_ema_avg_fn(0.8)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.8), "use_buffers": False}]
)
@pytest.mark.exhaustive
def test_weight_averaging_is_sharded_too(ranks, how):
    class Weighing(WeightAveraging):
        def on_train_epoch_start(self, trainer, model):
            weights = list(self._average_model.parameters())
            model.fraction = held_elements(weights) / sum(each.numel() for each in weights)

    def check():
        runs = like_ddp(
            Stack, settings=lambda: {"callbacks": [Weighing(**how)], "validation": BATCHES[:1], "max_epochs": 2}
        )
        assert all(run.model.fraction < 0.4 for run in runs)

    ranks.run(3, check)


# Gradients in hooks


class Inspecting(Task):
    def on_after_backward(self):
        self.validation_losses += [weight.grad.abs().max().item() for weight in self.net.blocks[0].parameters()]
        self.net.blocks[1].up.weight.grad[3:5] = 0
        self.net.blocks[1].up.bias.grad = None

    def on_before_optimizer_step(self, optimizer):
        norms = L.pytorch.utilities.grad_norm(self, 2)
        self.log_dict(norms)
        self.validation_losses += [float(norm) for norm in norms.values()]
        self.validation_losses.append(nn.utils.clip_grad_norm_(self.parameters(), 0.1, foreach=True).item())
        for weight in self.net.blocks[2].parameters():
            weight.grad = weight.grad + 0.1 * weight.detach()
            self.validation_losses += [optimizer.state[weight]["exp_avg"].std().item()] if self.global_step else []


def test_hooks_read_and_change_gradients_and_read_the_state(ranks):
    ranks.run(2, lambda: like_ddp(lambda: Inspecting(Stack()), tolerance=1e-4) and None)


# Building


class OnMeta(Task):
    def __init__(self, device, build=Stack):
        super().__init__(None)
        self.device_to_build_on, self.build = device, build

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(5)
            with torch.device(self.device_to_build_on):
                self.net = self.build()


@pytest.mark.parametrize("backend_name", ["torch", "deepspeed"])
def test_a_model_built_on_meta_gets_the_values_that_it_would_have_had(ranks, backend_name):
    def check():
        expected = fit(lambda: OnMeta("cpu"), plain(), BATCHES)
        for stage in (1, 3):
            run = fit(lambda: OnMeta("meta"), zero(stage, zero_backend=backend_name), BATCHES)
            assert_same_weights(run.model, expected.model)
        with pytest.raises(ValueError, match=r"net\.gain.* were built on the meta device.*reset_parameters"):
            fit(lambda: OnMeta("meta", Odd), zero(3, zero_backend=backend_name), BATCHES)

    ranks.run(2, check)


# Precision


@pytest.mark.parametrize(("stage", "engine"), [(1, "torch"), (2, "auto"), (3, "torch")])
@pytest.mark.exhaustive_but("1-torch", "3-torch")
def test_under_mixed_precision_no_16_bit_copy_of_a_weight_waits_for_the_backward(ranks, stage, engine):
    class Counting(Task):
        def on_before_backward(self, loss):
            alive = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.bfloat16]
            self.copies = sum(each.shape in ((33, 16), (16, 33)) for each in alive)

    def copies(strategy):
        def build():
            net = Stack()
            net.blocks[0].up.requires_grad_(False)
            return Counting(net)

        # Hooks of its own make what autograd saves visible to the collector.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
            return fit(build, strategy, BATCHES[:2], precision="bf16-mixed")

    def check():
        expected, run = copies(plain()), copies(on_torch(stage, engine=engine))
        assert_same_training(run, expected, 1e-2 if engine == "auto" else 1e-5)
        assert run.model.copies == (DEVICE == "cuda" and stage < 3) < expected.model.copies  # of the frozen weight

    ranks.run(2, check)
