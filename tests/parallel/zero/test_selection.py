"""PyTorch runs ZeRO, unless the options need DeepSpeed. Then nothing steps in for it."""

import pytest
import torch
import torch.distributed as dist

from lightning_memopt import MemOptError
from tests.support.models import Stack, Task, tokens
from tests.support.training import fit, zero

BATCHES = tokens()[:1]


@pytest.mark.parametrize(
    ("options", "precision", "backend", "reason"),
    [
        ({"zero_stage": 0}, "bf16-true", None, None),
        ({"zero_stage": 2}, "32-true", "torch", "default"),
        ({"offload": "optimizer", "sharded_checkpoints": True}, "bf16-mixed", "torch", "default"),
        ({"zero_stage": 2}, "bf16-true", "deepspeed", "master weights"),
        ({"offload": "optimizer"}, "bf16-true", "deepspeed", "master weights"),
        ({"deepspeed_config": {}}, "32-true", "deepspeed", "deepspeed_config"),
        ({"zero_stage": 1, "zero_backend": "deepspeed"}, "32-true", "deepspeed", "zero_backend"),
        ({"deepspeed_config": {}, "zero_backend": "torch"}, "bf16-true", "torch", "zero_backend"),
    ],
)
def test_the_report_names_the_backend_and_the_reason(options, precision, backend, reason):
    run = fit(Stack, zero(None, **options), BATCHES, precision=precision)
    assert run.report.zero_backend == backend and run.notices == [] and not dist.is_initialized()
    if backend:
        assert reason in run.report.zero_backend_reason
        assert f"ZeRO backend: {backend} ({run.report.zero_backend_reason})" in str(run.report)


@pytest.mark.parametrize(("options", "precision"), [({}, "bf16-true"), ({"deepspeed_config": {}}, "32-true")])
def test_what_deepspeed_cannot_train_is_an_error_that_names_the_other(options, precision):
    def build():
        return Task(Stack(), lambda model: torch.optim.Adafactor(model.parameters()))

    with pytest.raises(MemOptError, match=r'Adafactor is not element-wise.*zero_backend="torch"'):
        fit(build, zero(1, **options), BATCHES, precision=precision)
    assert fit(build, zero(1, zero_backend="torch", **options), BATCHES, precision=precision).trainer.global_step == 1


def test_other_16_bit_weights_are_told_that_they_have_no_masters():
    def build():
        return Stack().bfloat16()

    [notice] = fit(build, zero(1), BATCHES).notices
    assert 'zero_backend="deepspeed" for float32 master weights' in notice
    assert fit(build, zero(1, zero_backend="torch"), BATCHES).notices == []


@pytest.mark.cuda
def test_deepspeed_serves_only_the_device_that_it_was_imported_for():
    with pytest.raises(MemOptError, match=r'imported for cuda.*zero_backend="torch"'):
        fit(Stack, zero(1, zero_backend="deepspeed"), BATCHES, accelerator="cpu")
