"""The ways in which training code uses logits. Each must give PyTorch's results, and never hold them whole."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import multiclass_accuracy
from torchmetrics.functional.text import perplexity

from tests.loss.eager import BATCH, LENGTH, VOCABULARY, WIDTH, Model, assert_chunked, compare, flat
from tests.support.device import DEVICE

pytestmark = pytest.mark.usefixtures("_new_tensors_on_the_device")

EVEN = torch.arange(0, VOCABULARY, 2)


def ids(labels):
    return labels.clamp(min=0)[..., None]


def log_probabilities(z, y):
    return z.log_softmax(-1).gather(-1, ids(y)).squeeze(-1)


def dpo(z, y):
    sums = (log_probabilities(z[:, :-1], y[:, 1:]) * (y[:, 1:] >= 0)).sum(1)
    return -F.logsigmoid(0.1 * (sums[0] - sums[1])) + z[:1].detach().mean() + z[1:][y[1:] >= 0].mean()


def selective_log_softmax(z, y):
    """Does as TRL's does in float32."""
    return z.gather(-1, ids(y)).squeeze(-1) - torch.stack([torch.logsumexp(row, -1) for row in z])


def by_sequence(z, y):
    """Does as TRL's `selective_log_softmax` does in 16 bits."""
    return torch.stack([log_probabilities(row, own) for row, own in zip(z, y, strict=True)])


def entropy_from_logits(z, y):
    """Does as TRL's does."""
    chunks = [F.log_softmax(chunk, -1) for chunk in z.reshape(-1, VOCABULARY).split(128)]
    return torch.cat([-(torch.exp(chunk) * chunk).sum(-1) for chunk in chunks])


def smoothed_by_hand(z, y):
    """Does as the label smoother of Hugging Face's Trainer does."""
    losses, padding = -F.log_softmax(z[..., :-1, :].contiguous(), -1), (y[:, 1:] < 0)[..., None]
    own, uniform = losses.gather(-1, ids(y[:, 1:])), losses.sum(-1, keepdim=True, dtype=torch.float32)
    return 0.9 * own.masked_fill_(padding, 0).sum() + 0.1 * uniform.masked_fill_(padding, 0).sum() / VOCABULARY


def softmax_by_hand(z, y):
    z = z - z.max(-1, keepdim=True).values
    return (z.exp() / z.exp().sum(-1, keepdim=True)).gather(-1, ids(y)).log()


def in_place(z, y):
    z /= 0.7
    return flat(z.masked_fill_(torch.arange(VOCABULARY) == 1, -torch.inf), y)


def in_place_on_a_view(z, y):
    return log_probabilities(z[:, :-1].div_(0.7), y[:, 1:]).sum() + flat(z, y)


def banned(z, y):
    before = z.clone()
    z[..., 3] = -1e4
    z[:, :, [5, -7]] = 2.0
    z[y < 0] = 0.0
    z[..., -100:] -= 1
    return flat(z, y) + flat(before, y)


def hooked(z, y):
    z.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return flat(z, y)


def hooked_afterwards(z, y):
    loss = flat(z, y)
    z.register_hook(lambda grad: grad[[1, 0, 2]])
    return loss


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


USES = {
    "soft cap and accuracy": lambda z, y: flat(z := torch.tanh(z / 3.0) * 3.0, y) + (z.argmax(-1) % 7 == y % 7).sum(),
    "dpo": dpo,
    "selective_log_softmax": selective_log_softmax,
    "by sequence": by_sequence,
    "entropy_from_logits": entropy_from_logits,
    "entropy": lambda z, y: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "categorical": lambda z, y: (own := torch.distributions.Categorical(logits=z)).entropy() + own.log_prob(y.abs()),
    "z-loss": lambda z, y: flat(z, y) + 1e-2 * z.logsumexp(-1).square().mean(),
    "two losses": lambda z, y: flat(z, y) + flat(z, y.flip(0)),
    "smoothed by hand": smoothed_by_hand,
    "softmax by hand": softmax_by_hand,
    "nll_loss": lambda z, y: nn.NLLLoss()(F.log_softmax(z, -1).transpose(1, 2), y),
    "focal": lambda z, y: F.nll_loss(((1 - z.softmax(-1)) ** 2 * z.log_softmax(-1)).flatten(0, 1), y.flatten()),
    "soft targets": lambda z, y: F.cross_entropy(z[:, :-1].mT, z[:, 1:].detach().softmax(-1).mT, label_smoothing=0.1),
    "take_along_dim": lambda z, y: torch.take_along_dim(z.softmax(-1), ids(y), -1),
    "a shorter index": lambda z, y: z.log_softmax(-1).gather(2, ids(y[:, 1:])),
    "pairs of indices": lambda z, y: -z.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), y.flatten()].mean(),
    "mask": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]) + z[y > VOCABULARY].sum(),
    "index with repeats": lambda z, y: F.cross_entropy(z[:, y[1] % 20].mT, y),
    "index_select": lambda z, y: F.cross_entropy(z.flatten(0, 1).index_select(0, y[1] % 99), y[2]),
    "last tokens": lambda z, y: F.cross_entropy(z[torch.arange(BATCH), y[1, :BATCH] % LENGTH], y[2, :BATCH]),
    "some classes": lambda z, y: F.cross_entropy(z[..., 100:-50].mT, y % 100),
    "a list of classes": lambda z, y: F.cross_entropy(z[..., EVEN].mT, y % 100) + z[:, -1, [4, 9]].square().sum(),
    "one class": lambda z, y: (z[..., 5] - z[..., 9:10].squeeze(-1)).sigmoid() + z.softmax(-1)[..., 0],
    "joined": lambda z, y: F.cross_entropy(torch.cat([z[:, 5:], z[:, :5] * 2], 1).mT, y),
    "an added class": lambda z, y: F.cross_entropy(torch.cat([z, y[..., None] % 3 * 1.0], -1).mT, y),
    "neighbours": lambda z, y: F.mse_loss((own := z.log_softmax(-1))[:, 1:], own[:, :-1]),
    "largest": lambda z, y: z.topk(3).values.square().mean() + z.amax(-1).mean() + z.max() + z.mT.min(1)[0].mean(),
    "top-k filter": lambda z, y: z.masked_fill(z < z.topk(5).values[..., -1:], -torch.inf).logsumexp(-1),
    "rank": lambda z, y: flat(z, y) + (z > z.gather(-1, ids(y))).sum(-1) + z.isnan().any(),
    "usage of the classes": lambda z, y: z.softmax(-1).mean((0, 1)).square().sum() + z.square().mean(),
    "normalized": lambda z, y: flat(F.normalize(z, dim=-1) * 20, y),
    "torchmetrics": lambda z, y: (
        multiclass_accuracy(z.mT, z.argmax(-1).where(y > 4000, y), VOCABULARY, "micro", ignore_index=-100)
        + perplexity(z, y, ignore_index=-100).log()
    ),
    "in place": in_place,
    "in place on a view": in_place_on_a_view,
    "banned tokens": banned,
    "a glance": lambda z, y: flat(z, y) + z[0, 0].tolist()[5] + z[1, 2, 3].item() + z[:, -1].flip(1)[0, 0].detach(),
    "hook": hooked,
    "hook afterwards": hooked_afterwards,
    "custom function": lambda z, y: flat(Reversed.apply(z), y),
}


@pytest.mark.parametrize("use", USES)
def test_the_logits_stay_in_chunks(use):
    assert_chunked(USES[use], tolerance=3e-5)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ["soft cap and accuracy", "dpo", "entropy", "torchmetrics", "banned tokens"])
def test_without_gradients(use, context):
    assert_chunked(USES[use], context=context)


@pytest.mark.parametrize("use", ["soft cap and accuracy", "by sequence", "z-loss", "nll_loss"])
def test_under_autocast(use):
    assert_chunked(USES[use], context=lambda: torch.autocast(DEVICE, torch.bfloat16), tolerance=2e-2)


class Learned(Model):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.prior = nn.Parameter(torch.linspace(0, 1, VOCABULARY))

    def forward(self, tokens):
        return super().forward(tokens) / self.temperature + self.prior


def test_a_learned_temperature_and_bias():
    assert_chunked(flat, model=Learned())


class Pair(nn.Module):
    def __init__(self, is_taught):
        super().__init__()
        self.student, self.is_taught = Model(), is_taught
        self.teacher = nn.Sequential(nn.Embedding(VOCABULARY, 2 * WIDTH), nn.Linear(2 * WIDTH, VOCABULARY))

    def forward(self, tokens):
        with torch.set_grad_enabled(not self.is_taught):
            teacher = self.teacher(tokens)
        return self.student(tokens), teacher


def jensen_shannon(s, t, y):
    """Does as TRL's generalized knowledge distillation does."""
    s, t = F.log_softmax(s[:, :-1] / 2, -1), F.log_softmax(t[:, :-1] / 2, -1)
    mixture = torch.logsumexp(torch.stack([s + torch.tensor(0.7).log(), t + torch.tensor(0.3).log()]), 0)
    own, other = (F.kl_div(mixture, each, reduction="none", log_target=True) for each in (s, t))
    return (0.7 * own + 0.3 * other)[y[:, 1:] >= 0].sum()


DISTILLATIONS = {
    "kl_div": lambda s, t, y: F.kl_div((s / 2).log_softmax(-1), t.softmax(-1), reduction="batchmean") + flat(s, y),
    "reverse": lambda s, t, y: (s.softmax(-1) * (s.log_softmax(-1) - t.log_softmax(-1))).sum(-1) * (y >= 0),
    "shifted": lambda s, t, y: F.cross_entropy(s[:, 1:].flatten(0, 1), t[:, :-1].flatten(0, 1).softmax(-1)),
    "top-k": lambda s, t, y: (top := t.topk(8)).values.softmax(-1) * s.log_softmax(-1).gather(-1, top.indices),
    "jensen-shannon": jensen_shannon,
    "distributions": lambda s, t, y: torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each) for each in (t, s))
    ),
}


@pytest.mark.parametrize(("use", "is_taught"), [*((use, True) for use in DISTILLATIONS), ("kl_div", False)])
def test_between_two_models(use, is_taught):
    assert_chunked(lambda pair, y: DISTILLATIONS[use](*pair, y), model=Pair(is_taught), tolerance=3e-5)


def test_a_teacher_may_be_updated_before_the_backward_pass():
    def backward(loss):
        weight.data.mul_(2)
        loss.backward()
        weight.data.div_(2)

    weight = (model := Pair(is_taught=True)).teacher[1].weight
    assert_chunked(lambda pair, y: DISTILLATIONS["reverse"](*pair, y), model=model, backward=backward)


@pytest.mark.parametrize("shape", [(VOCABULARY,), (BATCH, LENGTH, VOCABULARY)])
def test_a_tensor_may_be_overwritten_once_it_is_combined_with_logits(shape):
    def use(z, y):
        prior = torch.arange(math.prod(shape)).sin().view(shape)
        z = z + prior
        prior.data.zero_()
        return flat(z, y)

    assert compare(use)[0] == (True, None)


PRODUCTS = {
    "@": lambda hidden, model: hidden @ model.embed.weight.T,
    "matmul": lambda hidden, model: torch.matmul(hidden, model.embed.weight.float().transpose(0, 1)) + model.head.bias,
    "mm": lambda hidden, model: hidden.flatten(0, 1).mm(model.head.weight.t()),
    "linear": lambda hidden, model: F.linear(hidden, model.embed.weight, bias=model.head.bias),
    "cosine": lambda hidden, model: F.linear(hidden, F.normalize(model.embed.weight)),
    "einsum": lambda hidden, model: torch.einsum("btd,vd->btv", hidden, model.embed.weight),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_head_that_is_no_module(product):
    class Tied(Model):
        def forward(self, tokens):
            return PRODUCTS[product](self.embed(tokens).tanh(), self)

    assert_chunked(flat, model=Tied(), steps=2)
