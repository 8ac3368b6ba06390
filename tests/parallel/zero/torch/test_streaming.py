"""State on files, on the PyTorch backend: it learns what plain Lightning learns, and a failing disk is named."""

import copy
import multiprocessing
import os
import shutil
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_memopt import MemOptError
from lightning_memopt.device import state_files
from lightning_memopt.device.host import Host
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.parallel.sharded_tensor import local_of
from tests.parallel.zero.torch import test_any_module as any_module
from tests.parallel.zero.torch.test_any_module import BATCHES, OnMeta, stepped_by
from tests.support.device import DEVICE
from tests.support.models import ConvNet, Residual, Stack, Task, images, llama
from tests.support.optimizers import Normalizing
from tests.support.training import (
    WeightAveraging,
    assert_same_training,
    assert_same_weights,
    fit,
    fit_like_plain,
    needs_weight_averaging,
    plain,
    zero,
)

pytestmark = pytest.mark.cpu


@contextmanager
def at_small_scale():
    """Tiny weights go to files too, and a matrix is updated in three slices."""
    with mock.patch.object(state_files, "_SMALLEST", 64), mock.patch.object(Host, "update_chunk_bytes", 800):
        yield


def streaming(offload="all", folder="swap", **options):
    return zero(3, zero_backend="torch", offload=offload, offload_path=folder, **options)


def like_plain(build, batches=BATCHES, settings=dict, tolerance=1e-5, **options):
    expected = fit(build, plain(find_unused_parameters=True), batches, **settings())
    with at_small_scale():
        run = fit(build, streaming(**options), batches, **settings())
    assert_same_training(run, expected, tolerance)
    assert run.report.offloaded_state > 0
    return run


class Locating(Task):
    def on_before_optimizer_step(self, optimizer):
        weight = self.net.blocks[0].up.weight
        tensors = {"weight": weight, "gradient": weight.grad, **optimizer.state.get(weight, {})}
        self.on_files = {name for name, tensor in tensors.items() if is_on_file(local_of(tensor.detach()))}


class Keeping(Task):
    """Holds on to gradients without copying them, and reads them after they were clipped."""

    kept = ()

    def on_train_batch_end(self, *_):
        self.kept = [*self.kept, self.net.head.weight.grad]
        self.validation_losses += [gradient.norm().item() for gradient in self.kept]


class NeverZeroing(Task):
    def optimizer_zero_grad(self, *_):
        pass


class Counting(torch.optim.SGD):
    """Counts its steps in itself and in its groups, and draws random numbers."""

    steps = 0

    def step(self, closure=None):
        loss = closure() if closure else None
        self.steps += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                weight.data -= (weight.grad + 0.1 * torch.rand_like(weight)) * 0.1 / (self.steps + group["count"])
        return loss


def tied():
    net = Stack(tied=True)
    net.blocks[1].down.weight.data = net.blocks[0].down.weight.data
    return net


CLIPPED = {"gradient_clip_val": 0.1}
CASES = any_module.STEPS | {name: (build, {}) for name, build in any_module.OPTIMIZERS.items()}
CASES |= {
    "clipped and accumulated": (Stack, CLIPPED | {"accumulate_grad_batches": 2, "validation": BATCHES[:1]}),
    "clipped by value": (Stack, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "hooks that change gradients": (lambda: any_module.Inspecting(Stack()), CLIPPED),
    "unfreezing": (any_module.Thawing, CLIPPED),
    "a teacher": (partial(any_module.Teaching, "hook"), {}),
    "an average in a dict": (lambda: any_module.Shadowing(Stack()), {"validation": BATCHES[:1]}),
    "mixed precision": (Stack, {"precision": "bf16-mixed"}),
}
ON_ONE_DEVICE = {
    "gradients that are kept": (lambda: Keeping(Stack()), CLIPPED),
    "gradients that are never zeroed": (lambda: NeverZeroing(Stack()), CLIPPED),
    "an optimizer that counts": (stepped_by(Counting), {}),
    "an optimizer that relates its weights": (stepped_by(Normalizing, lr=1e-3, momentum=0.9), CLIPPED),
    "weights that share memory": (tied, CLIPPED),
    "true 16 bits": (Stack, {"precision": "bf16-true"}),
}


@pytest.mark.parametrize("case", CASES | ON_ONE_DEVICE)
def test_one_device_learns_the_same(case):
    build, settings = (CASES | ON_ONE_DEVICE)[case]
    like_plain(build, settings=lambda: settings, tolerance=1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive_but("odd weights", "clipped and accumulated")
def test_two_ranks_learn_the_same(ranks, case):
    build, settings = CASES[case]
    ranks.run(2, lambda: like_plain(build, settings=lambda: settings, tolerance=1e-4) and None)


@pytest.mark.parametrize("offload", ["optimizer", "all"])
@pytest.mark.parametrize("size", [1, 2])
def test_the_state_is_on_files_and_resumes_from_a_checkpoint_that_needs_none(ranks, size, offload, tmp_path):
    def check():
        run = like_plain(lambda: Locating(Stack()), offload=offload)
        assert run.model.on_files == {"gradient", "exp_avg", "exp_avg_sq", *["weight"] * (offload == "all")}
        run.trainer.save_checkpoint("file.ckpt")
        expected = fit(Stack, plain(), BATCHES, max_epochs=2)
        assert_same_weights(fit(Stack, plain(), BATCHES, ckpt_path="file.ckpt", max_epochs=2).model, expected.model)
        with at_small_scale():
            fit(Stack, streaming(offload, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("shards.ckpt")
            for path in ("file.ckpt", "shards.ckpt"):
                resumed = fit(lambda: Locating(Stack()), streaming(offload), BATCHES, ckpt_path=path, max_epochs=2)
                assert_same_weights(resumed.model, expected.model)
                assert resumed.model.on_files == run.model.on_files

    ranks.run(size, check)
    assert list((tmp_path / "swap").iterdir()) == []


def test_recompute_on_the_engine_and_channels_last():
    like_plain(Stack, engine="ort", recompute="layer", settings=lambda: CLIPPED)
    like_plain(lambda: ConvNet().to(memory_format=torch.channels_last), images(), lambda: CLIPPED)


def test_loss_scaling_skips_the_same_steps():
    def settings():
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20)
        return CLIPPED | {"plugins": [MixedPrecision("16-mixed", DEVICE, scaler)], "max_epochs": 2}

    assert like_plain(Stack, settings=settings, tolerance=1e-3).trainer.precision_plugin.scaler.get_scale() < 2**20


def test_hooks_fire_once_a_step_and_see_the_updated_weights():
    seen = []

    def hooked(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        optimizer.register_step_post_hook(lambda *_: model.validation_losses.append(model.net.head.weight.std().item()))
        return optimizer

    with register_optimizer_step_post_hook(lambda *_: seen.append(None)):
        run = like_plain(lambda: Task(Stack(), hooked))
    assert len(run.model.validation_losses) == len(BATCHES) and len(seen) == 2 * len(BATCHES)


@needs_weight_averaging
def test_averages_stream_too():
    class ByHand(L.Callback):
        def on_fit_start(self, trainer, model):
            self.average = copy.deepcopy(model.net)

    run = like_plain(Stack, settings=lambda: {"callbacks": [WeightAveraging(), ByHand()], "validation": BATCHES[:1]})
    averaging, by_hand = run.trainer.callbacks[:2]
    assert is_on_file(averaging._average_model.module.net.head.weight) and is_on_file(by_hand.average.head.weight)


def test_a_weight_that_the_user_has_a_view_of_stays_in_memory_and_is_named():
    class Viewing(Task):
        def __init__(self):
            super().__init__(Stack())
            self.view = self.net.head.weight.detach()[0]

        def on_train_batch_end(self, *_):
            self.validation_losses.append(self.view.sum().item())

    [notice] = like_plain(Viewing).notices
    assert "net.head.weight" in notice and "in memory" in notice


@pytest.mark.parametrize("how", ["cpu", "meta", "from_pretrained"])
def test_a_model_goes_to_files_as_it_is_built(how):
    llama().to(torch.bfloat16).save_pretrained("model")

    def pretrained():
        return type(llama()).from_pretrained("model", dtype=torch.float32).train()

    class Built(OnMeta):
        def configure_model(self):
            super().configure_model()
            matrices = [weight for weight in self.parameters() if weight.ndim == 2 and not weight.is_meta]
            self.in_memory = sum(not is_on_file(weight) for weight in matrices)

    build = partial(Built, "cpu", pretrained) if how == "from_pretrained" else partial(Built, how)
    expected = fit(partial(Built, "cpu") if how == "meta" else build, plain(), BATCHES)
    with at_small_scale():
        run = fit(build, streaming(), BATCHES)
    assert_same_weights(run.model, expected.model)
    assert run.model.in_memory <= 1 < expected.model.in_memory


def test_a_forked_process_writes_to_its_own_copy():
    model = like_plain(Stack).model
    before = model.net.head.weight.clone()
    child = multiprocessing.get_context("fork").Process(target=model.net.head.weight.data.zero_)
    child.start()
    child.join()
    assert child.exitcode == 0 and torch.equal(model.net.head.weight, before)


# Disks


def wide():
    return Stack([Residual(width=520) for _ in range(2)], width=520)


@pytest.mark.parametrize(("folder", "cause"), [("/dev/shm", "tmpfs"), ("file/swap", "cannot be written")])
def test_an_unsuitable_folder_is_named(folder, cause):
    Path("file").touch()
    with pytest.raises(MemOptError, match=f"offload_path=.*{cause}"):
        fit(Stack, streaming(folder=folder))


@pytest.mark.parametrize("size", [1, 2])
def test_too_little_room_is_named_before_the_first_step(ranks, small_disk, size):
    folder = small_disk("24M")

    def check():
        model = Task(wide())
        with pytest.raises(MemOptError, match=r"offload_path=.*do not fit.*free"):
            fit(lambda: model, streaming(folder=folder))
        assert model.losses == []

    ranks.run(size, check)


def test_a_disk_that_others_fill_changes_nothing_and_a_killed_job_leaves_nothing(ranks, small_disk):
    folder = small_disk("64M")
    free = shutil.disk_usage(folder).free

    class Filling(Task):
        def on_train_start(self):
            with (folder / "filler").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - 2**14)

    class Dying(Task):
        def on_train_batch_end(self, *_):
            os.kill(os.getpid(), signal.SIGKILL)

    def check():
        settings = {"accumulate_grad_batches": 2, "max_epochs": 2} | CLIPPED
        run = fit(lambda: Filling(wide()), streaming(folder=folder), **settings)
        assert_same_training(run, fit(wide, plain(), **settings), 1e-4)

    ranks.run(1, check)
    ranks.close()
    (folder / "filler").unlink()
    ranks.run(1, lambda: fit(lambda: Dying(wide()), streaming(folder=folder)), dying=[0])
    os.sync()
    assert [path.name for path in folder.iterdir()] == ["lost+found"] and shutil.disk_usage(folder).free > 0.99 * free


def test_weights_with_no_room_in_memory_come_back_on_files(ranks):
    def wide():
        return Stack(width=128)

    def check():
        with mock.patch("lightning_memopt.session.Session._room", return_value=0):
            run = fit_like_plain(wide, zero(3))
        return is_on_file(run.model.net.blocks[0].up.weight)

    assert ranks.run(3, check) == [True] * 3
