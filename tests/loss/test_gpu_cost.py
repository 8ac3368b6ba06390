"""What a step asks of a GPU, beside plain Lightning: kernels, waits and memory."""

import warnings
from contextlib import ExitStack

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memopt import MemOptStrategy
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import device_of
from lightning_memopt.loss import head
from tests.support.models import Task, gpt2, tokens
from tests.support.training import assert_same_training, fit

pytestmark = pytest.mark.cuda


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # so that what a subclass does comes back here
        result = operator(*args, **kwargs or {})
        is_idle = operator.is_view or "empty" in operator.name() or "view" in operator.name()
        self.count += not is_idle and all(each.is_cuda for each in tensors_in((args, result)) if each.ndim)
        return result


class Cost(L.Callback):
    """Measures each step. The latest counts."""

    def on_train_batch_start(self, *_):
        torch.cuda.reset_peak_memory_stats()
        self._before, self._stack = torch.cuda.memory_allocated(), ExitStack()
        self._warnings = self._stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        self._kernels = self._stack.enter_context(Kernels())
        torch.cuda.set_sync_debug_mode("warn")
        self._stack.callback(torch.cuda.set_sync_debug_mode, "default")

    def on_train_batch_end(self, *_):
        self._stack.close()
        self.kernels, self.peak = self._kernels.count, torch.cuda.max_memory_allocated() - self._before
        self.waits = sum("synchronizing" in str(each.message) for each in self._warnings)

    def on_exception(self, *_):
        self._stack.close()


def capped_with_accuracy(logits, labels):
    logits = 30 * torch.tanh(logits / 30)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + (logits.argmax(-1) == labels).float().mean()


LOSSES = {
    "shifted": lambda logits, labels: F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "masked": lambda logits, labels: F.cross_entropy(logits[labels > 9], labels[labels > 9]),
    "soft cap and accuracy": capped_with_accuracy,
}


def test_a_default_chunk_has_some_hundreds_of_mib(default_chunks):
    for vocabulary, width in ((32000, 4096), (50257, 768), (262144, 5376)):
        assert 300 << 20 < 4 * vocabulary * head.piece_rows(vocabulary, width, device_of("cuda")) <= 512 << 20


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_chunked_loss_saves_memory_for_few_more_kernels_and_no_more_waits(loss, precision, monkeypatch):
    """The logits have four chunks, as those of GPT-2 on 8 x 1,024 tokens do."""

    class Scoring(Task):
        def loss(self, batch):
            return LOSSES[loss](self.net(batch["input_ids"]).logits, batch["labels"])

    def build():
        return Scoring(gpt2(12, vocab_size=8192))

    monkeypatch.setattr(head, "_ACCELERATOR_CHUNK", 128 * 8192)
    plain, ours, batches = Cost(), Cost(), tokens([(8, 64)] * 2)
    expected = fit(build, "auto", batches, callbacks=[plain], precision=precision)
    run = fit(build, MemOptStrategy(), batches, callbacks=[ours], precision=precision)
    assert_same_training(run, expected, 1e-5 if precision == "32-true" else 1e-2)
    assert run.report.chunked_loss and not run.report.chunked_loss_fallback
    assert ours.kernels <= 1.15 * plain.kernels and 0 < ours.waits <= plain.waits
    assert ours.peak < 0.6 * plain.peak
