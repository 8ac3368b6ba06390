"""Compares a step under the chunked loss with eager PyTorch."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memopt.device import device_of
from lightning_memopt.errors import Notices
from lightning_memopt.loss.chunked_loss import ChunkedLoss
from lightning_memopt.loss.logits import Logits
from tests.support.device import DEVICE

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 50, 8, 8200
CHUNK = 64 * VOCABULARY


class Model(nn.Module):
    def __init__(self, bias=True, tied=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=bias)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if Logits in types:
            return NotImplemented  # so that what a subclass does comes back here
        result = operator(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def chunked_loss_of(model):
    return ChunkedLoss(model, [], device_of(DEVICE), Notices())


def flat(logits, labels, **settings):
    return F.cross_entropy(logits.view(-1, VOCABULARY), labels.view(-1), **settings)


def compare(step, *, model=None, context=nullcontext, backward=None, tolerance=1e-5, steps=1):
    """Asserts that `step(logits, labels)` and its gradients are PyTorch's. Returns the outcome and the largest size."""
    torch.manual_seed(0)
    model = (model or Model()).to(DEVICE)
    tokens, labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH))
    labels[0, 10:30] = -100

    def run(scope):
        model.zero_grad()
        with scope, context():
            loss = step(model(tokens), labels)
        if loss.requires_grad:
            (backward or torch.Tensor.backward)((loss * torch.linspace(0.5, 2, loss.numel()).view(loss.shape)).sum())
        return [loss, *(weight.grad for weight in model.parameters())]

    expected = run(nullcontext())
    chunked = chunked_loss_of(model)
    for _ in range(steps):
        with chunked.installed(), LargestTensor() as largest:
            actual = run(chunked.step(training=True))
        for ours, theirs in zip(actual, expected, strict=True):
            scale = 0 if theirs is None else theirs.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
    return chunked.outcome(), largest.elements


def assert_chunked(step, **settings):
    outcome, largest = compare(step, **settings)
    assert outcome == (True, None), outcome
    assert largest < 1.5 * CHUNK, largest
