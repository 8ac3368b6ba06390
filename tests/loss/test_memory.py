"""The memory that a step's loss takes, which a budget plans from the first step."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device import device_of
from lightning_memopt.loss.head import piece_rows
from lightning_memopt.loss.logits import Logits
from tests.loss.eager import chunked_loss_of
from tests.support.device import DEVICE

pytestmark = pytest.mark.usefixtures("_new_tensors_on_the_device")

VOCABULARY = 4096


class Peak(TorchDispatchMode):
    """Counts the bytes of the storages that operators make, for as long as those live."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if Logits in types:
            return NotImplemented  # so that what a subclass does comes back here
        result = operator(*args, **kwargs or {})
        read = {id(each.untyped_storage()) for each in tensors_in((args, kwargs))}
        for storage in (each.untyped_storage() for each in tensors_in(result) if not each.is_meta):
            if id(storage) not in read | self.alive.keys():
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def tied(width):
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY, bias=False))
    model[1].weight = model[0].weight
    return model


def peak_of_step(model, chunked, count, peak=None):
    tokens, peak = torch.randint(VOCABULARY, (count,)), peak or Peak()
    model.zero_grad()
    peak.peak = 0
    with chunked.installed(), peak:
        with chunked.step(training=True):
            loss = F.cross_entropy(model(tokens), tokens)
        loss.backward()
    return peak.peak, loss


@pytest.mark.parametrize("rows", [None, 64])
@pytest.mark.parametrize("width", [16, 384])
def test_under_a_budget_fewer_tokens_never_take_more(width, rows):
    model = tied(width).requires_grad_(False)  # as under LoRA, where no gradient of a weight hides the logits
    model.insert(1, nn.LayerNorm(width))
    chunked = chunked_loss_of(model)
    chunked.limit_pieces(rows)
    peaks = [peak_of_step(model, chunked, count)[0] for count in (32, 65, 128, 200)]
    assert max(peaks) == peaks[-1], peaks


def test_logits_with_more_rows_than_a_planned_piece_are_chunked_and_reported():
    model = tied(384)
    chunked, default = chunked_loss_of(model), piece_rows(VOCABULARY, 384, device_of(DEVICE))
    chunked.limit_pieces(64)
    peak_of_step(model, chunked, 65)
    assert chunked.outcome() == (True, None) and chunked.deferred_heads() == [(VOCABULARY, 384, 65, default)]
    peak_of_step(model, chunked, 8)
    assert chunked.deferred_heads() == []


def test_a_tied_head_takes_no_more_in_later_steps_than_in_the_first():
    model, peak = tied(96), Peak()
    chunked = chunked_loss_of(model)
    steps = [peak_of_step(model, chunked, 300, peak) for _ in range(3)]  # which keeps each loss, as a logger may
    assert chunked.outcome() == (True, None) and steps[-1][0] < steps[0][0] + model[0].weight.nbytes / 100
