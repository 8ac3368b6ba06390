"""What matters on a GPU. Most of it runs on a CPU too, as far as one can stand in."""

import os
import time
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_memopt
from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.budget.forecast.kernels import has_fused_attention
from lightning_memopt.budget.plan import Hardware, Plan
from lightning_memopt.loss import expression
from lightning_memopt.optim.probe import why_not_elementwise
from lightning_memopt.parallel import ranks as ranks_module
from tests.support.device import DEVICE, IS_EMULATED
from tests.support.models import Residual, Stack, Task, attending, gpt2, llama, tokens
from tests.support.planning import predictor_of
from tests.support.ranks import with_device_backend
from tests.support.training import (
    assert_same_weights,
    fit,
    fit_like_plain,
    loader,
    make_trainer,
    plain,
    planned,
    world,
    zero,
)


def test_evaluation_at_stage_3_broadcasts_no_weight_that_is_on_the_host(ranks):
    def check():
        torch.manual_seed(world()[0])  # all the same, every rank must end with rank 0's weights
        model, broadcast = Task(Stack()), []
        with mock.patch(
            "torch.distributed.utils._sync_params_and_buffers", lambda _, states, *__: broadcast.extend(states)
        ):
            make_trainer(zero(3)).test(model, loader(tokens()), verbose=False)
        assert not broadcast
        torch.manual_seed(world()[0])
        make_trainer(plain()).test(expected := Task(Stack()), loader(tokens()), verbose=False)
        assert model.validation_losses == pytest.approx(expected.validation_losses)

    ranks.run(2, check)


@pytest.mark.parametrize("options", [{"zero_stage": 3}, {"memory_budget": "8GiB"}])
def test_lightning_and_the_user_keep_their_local_rank(ranks, options):
    class Asking(Task):
        def ask(self, *args):
            self.answers.append((self.trainer.local_rank, int(os.environ["LOCAL_RANK"])))

        prepare_data = configure_model = on_train_batch_end = ask

    def check():
        model = Asking(Stack())
        model.answers = []
        fit(lambda: model, MemOptStrategy(engine="torch", **options), tokens()[:2])
        return model.answers

    assert ranks.run(2, check) == [[(0, 0)] * 4, [(1, 1)] * 3]  # only local rank 0 prepares the data


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and isinstance(args[0], nn.Parameter):
            self.storages.append(StorageWeakRef(result.untyped_storage()))
        return result


class CachingPrecision(MixedPrecision):
    def autocast_context_manager(self):  # as before Lightning 2.6
        return torch.autocast(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("frozen", [False, True])
def test_stage_3_keeps_no_16_bit_copy_of_a_weight_for_the_backward_pass(ranks, frozen):
    class Watched(Task):
        def loss(self, batch):
            with Casts() as casts:
                loss = super().loss(batch)
            self.kept = (sum(not storage.expired() for storage in casts.storages), len(casts.storages))
            return loss

    def build():
        net = Stack()
        net.blocks.requires_grad_(not frozen)
        return Watched(net)

    def check():
        plugins, batches = [CachingPrecision("bf16-mixed", DEVICE)], tokens([(2 * 33, 1)] * 2)  # as tall as a weight
        return fit_like_plain(build, zero(3), batches, plugins=plugins, tolerance=1e-3).model.kept

    assert ranks.run(2, check) == [(0, 14)] * 2


def test_a_plugin_that_replaces_layers_is_seen_before_they_are_split(ranks):
    class Custom(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Replacing(Precision):
        def convert_module(self, module):
            for block in module.net.blocks:
                block.out = Custom(block.out.in_features, block.out.out_features)
            return module

    def check():
        with pytest.raises(MemOptError, match=r"net\.blocks\.0\.out is a Custom"):
            make_trainer(planned(0), plugins=[Replacing()]).test(Task(attending()), loader(tokens()))

    ranks.run(2, check)


def test_an_optimizer_is_probed_on_the_device_where_it_steps():
    class Picky(torch.optim.SGD):
        def step(self):
            raise RuntimeError(f"on {self.param_groups[0]['params'][0].device.type}")

    assert "RuntimeError: on meta" in why_not_elementwise(Picky(Stack().parameters()), torch.device("meta"), "ZeRO")


def test_offloaded_gradients_are_read_only_once_their_copies_have_landed(on_deepspeed):
    from deepspeed import get_accelerator

    from lightning_memopt.parallel.zero.deepspeed import reduction as gradients

    events, norm = [], gradients.ShardedGradient._norm
    with (
        mock.patch.object(get_accelerator(), "synchronize", lambda: events.append("wait")),
        mock.patch.object(gradients.ShardedGradient, "_norm", lambda self: events.append("read") or norm(self)),
    ):
        fit(Stack, zero(2, offload="optimizer"), tokens()[:1], callbacks=[Noting(events)])
    assert events[events.index("backward") :][:3] == ["backward", "wait", "read"]


class Noting(L.Callback):
    def __init__(self, events):
        self.on_after_backward = lambda *_: events.append("backward")


def test_a_budget_counts_the_runtimes_own_memory_on_a_gpu():
    eager, runtime = (predictor_of(llama, tokens()[0], Hardware("cuda", engine)) for engine in ("inductor", "ort"))
    plan = Plan(dict.fromkeys(eager.profile.blocks, "off"))
    assert runtime.peak(plan).other > eager.peak(plan).other + (32 << 20)


def test_the_planner_knows_that_grouped_attention_in_float32_keeps_its_scores():
    def kept(length, precision):
        build = lambda: llama(hidden_size=32)  # noqa: E731
        profile = predictor_of(build, tokens([(1, length)])[0], Hardware("cuda", "torch", precision)).profile
        return profile.blocks["net.model.layers.0"]["off"].kept

    assert kept(2048, "32-true") > 3.5 * kept(1024, "32-true")
    assert kept(2048, "bf16-mixed") < 2.1 * kept(1024, "bf16-mixed")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_planner_counts_on_no_attention_kernel_that_pytorch_lacks(dtype):
    for head_size, key_heads, is_masked in [(s, k, m) for s in (6, 64, 320) for k in (2, 4) for m in (False, True)]:
        query, key = (torch.ones(2, heads, 32, head_size, dtype=dtype, device="cuda") for heads in (4, key_heads))
        mask = query.new_zeros(32, 32) if is_masked else None
        chosen = torch._fused_sdp_choice(query.requires_grad_(), key, key, mask, enable_gqa=key_heads < 4)
        if has_fused_attention(dtype, head_size, is_grouped=key_heads < 4, is_masked=is_masked):
            assert chosen != SDPBackend.MATH.value


@pytest.mark.parametrize("settings", [{}, {"reduction": "none"}, {"weight": torch.rand(9000), "label_smoothing": 0.1}])
def test_the_loss_masks_ignored_tokens_where_it_cannot_read_them(monkeypatch, settings):
    class Wide(Stack):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 9000)

        def forward(self, input_ids, labels):
            scores, targets = (
                self.head(self.body(self.embed(input_ids))).flatten(0, 1),
                labels.where(labels % 3 > 0, -100),
            )
            own = {name: value.to(DEVICE) if name == "weight" else value for name, value in settings.items()}
            return F.cross_entropy(scores, targets.flatten(), **own).mean()

    monkeypatch.setattr(expression, "can_read", lambda tensor: False)
    assert fit_like_plain(Wide, zero(0), tokens([(4, 40)] * 2)).report.chunked_loss


@pytest.mark.parametrize(("strategy", "size"), [(lambda: zero(2), 2), (lambda: zero(3), 2), (lambda: planned(1), 4)])
def test_flags_and_counts_go_over_the_host_group(ranks, strategy, size):
    def check():
        with_device_backend()
        backends, all_reduce = set(), dist.all_reduce

        def watched(tensor, op=dist.ReduceOp.SUM, group=None, **kwargs):
            backends.update([dist.get_backend(group)] * (not tensor.is_floating_point() and tensor.ndim > 0))
            return all_reduce(tensor, op, group, **kwargs)

        with mock.patch.object(dist, "all_reduce", watched):
            fit(attending, strategy(), tokens()[:2], validation=tokens()[:1])
        return backends

    assert ranks.run(size, check) == [{"gloo"}] * size


class FailingOn(L.Callback):
    def __init__(self, hooks):
        """`hooks` has for each rank the hook that it raises in, if any."""
        setattr(self, hooks[world()[0]] or "unused", self.fail)

    def fail(self, trainer, *args):
        if trainer.global_step == 1:
            raise ValueError(f"the fault of rank {trainer.global_rank}")


@pytest.mark.parametrize("stage", [0, 3])
def test_one_ranks_error_ends_the_collectives_of_the_others(ranks, stage):
    def check():
        with_device_backend()
        began = time.monotonic()
        with pytest.raises(ValueError, match="the fault of rank 1"):
            fit(Stack, zero(stage), callbacks=[FailingOn([None, "on_before_backward"])])
        return time.monotonic() - began

    assert max(ranks.run(2, check)) < 60


def test_ranks_that_fail_with_different_collectives_pending_are_not_taken_to_be_in_step(ranks):
    class Queueing(FailingOn):
        def fail(self, trainer, *args):
            if trainer.global_step == 1 and trainer.global_rank == 0:
                self.work = dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True)
            super().fail(trainer)

    def check():
        with_device_backend()
        with mock.patch.object(ranks_module, "_SECONDS_TO_FAIL_TOGETHER", 1), pytest.raises(ValueError, match="fault"):
            fit(Stack, zero(3), callbacks=[Queueing(["on_train_batch_start"] * 2)])  # a gather at the end would hang
        return dist.is_initialized()

    assert ranks.run(2, check, timeout=100) == [False, False]


READS_A_VERDICT = pytest.mark.xfail(reason="the verdict on each replay is read after the backward pass", strict=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"recompute": "layer"}, marks=READS_A_VERDICT), {"memory_budget": "50%"}]
)
def test_a_step_does_not_wait_for_the_gpu(options):
    class Strict(Task):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")
            return self.loss(batch)

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

    def build():
        net = Stack()
        net.head = nn.Linear(16, 8200)
        return Strict(net)

    try:
        assert fit(build, MemOptStrategy(**options), tokens([(8, 64)] * 3)).report.chunked_loss
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.engine("inductor")
@pytest.mark.parametrize("engine", ["auto", "ort"])
def test_flex_attention_never_holds_its_scores(engine):
    from torch.nn.attention.flex_attention import flex_attention

    attend, length = torch.compile(flex_attention), 8192

    class Flexible(Residual):
        def forward(self, x):
            heads = super().forward(x)[:, None]
            return attend(heads, heads, heads)[:, 0]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    strategy = MemOptStrategy(engine=engine, recompute="layer")
    run = fit(lambda: Stack([Flexible(), Flexible()]), strategy, tokens([(2, length)] * 2))
    assert torch.cuda.max_memory_allocated() - before < 4 * length**2
    assert engine == "auto" or "flex_attention" in run.report.layers[0].fallback


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.skipif(IS_EMULATED, reason="needs a CUDA extension, and the emulator cannot run it")
def test_an_optimizer_that_runs_only_on_a_gpu():
    from deepspeed.ops.adam import FusedAdam

    fit_like_plain(lambda: Task(Stack(), lambda model: FusedAdam(model.parameters(), 1e-2, eps=1e-3)), zero(2))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(("stage", "offload"), [(2, "optimizer"), (3, "all")])
def test_a_fused_optimizer_trains_and_resumes_under_offload(backends, stage, offload, precision):
    def build():
        return Task(Stack(), lambda model: torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, fused=True))

    def settings():
        if precision == "16-mixed":  # the first steps overflow
            return {"plugins": [MixedPrecision(precision, "cuda", torch.amp.GradScaler(init_scale=2.0**20))]}
        return {"precision": precision}

    expected = fit(build, plain(), max_epochs=2, **settings())
    fit(build, zero(stage, offload=offload), **settings()).trainer.save_checkpoint("half.ckpt")
    run = fit(build, zero(stage, offload=offload), ckpt_path="half.ckpt", max_epochs=2, **settings())
    tolerance = 1e-5 if precision == "32-true" else 2e-3
    assert run.model.losses == pytest.approx(expected.model.losses[4:], rel=tolerance)
    assert_same_weights(run.model, expected.model, tolerance)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("options", [{}, {"recompute": "layer"}, {"memory_budget": "3GiB"}], ids=str)
def test_gpt2_in_mixed_precision(options, precision):
    fit_like_plain(gpt2, MemOptStrategy(**options), precision=precision, tolerance=1e-2)


def test_only_the_classes_of_devices_name_cuda():
    package = Path(lightning_memopt.__file__).parent
    assert [path.name for path in package.rglob("*.py") if "torch.cuda." in path.read_text()] == ["accelerator.py"]
