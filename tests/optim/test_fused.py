import copy

import pytest
import torch
from torch import nn

from lightning_memopt.optim.fused import fused_on_cpu
from tests.support.models import Stack, Task, adamw
from tests.support.training import fit_like_plain, zero


def train(model, optimizer, spoil=lambda weight: None):
    """Returns whether PyTorch's fused kernel ran."""

    def closure():
        optimizer.zero_grad()
        model(torch.ones(2, 3, dtype=model.bias.dtype)).sin().sum().backward()
        spoil(model.weight)

    with torch.profiler.profile() as profile:
        optimizer.step(closure)
        closure()
        optimizer.step()
    return any("_fused_adam" in event.name for event in profile.events())


def transpose_gradient(weight):
    weight.grad = torch.arange(12.0).view(3, 4).T


@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "spoil", "fuses"),
    [
        (torch.optim.AdamW, {}, torch.float32, None, True),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}, torch.float32, None, True),
        (torch.optim.AdamW, {"foreach": False}, torch.float32, None, False),
        (torch.optim.AdamW, {"fused": False}, torch.float32, None, False),
        (torch.optim.AdamW, {}, torch.bfloat16, None, False),
        (torch.optim.AdamW, {}, torch.float32, transpose_gradient, False),
        (torch.optim.RMSprop, {}, torch.float32, None, False),
    ],
)
def test_adam_is_fused_where_that_changes_nothing(kind, settings, dtype, spoil, fuses):
    models = [model := nn.Linear(3, 4, dtype=dtype), copy.deepcopy(model)]
    ours, theirs = (kind(model.parameters(), lr=0.1, **settings) for model in models)
    extra = [spoil] if spoil else []
    with fused_on_cpu(ours):
        assert train(models[0], ours, *extra) == fuses
        assert not train(models[1], theirs, *extra)
        assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_an_optimizer_that_takes_no_hooks_still_trains():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
            self.zero_grad = inner.zero_grad

        def step(self, closure=None):
            return self.inner.step(closure)

    fit_like_plain(lambda: Task(Stack(), lambda model: Wrapper(adamw(model))), zero(0))


def test_autograd_still_notices_an_update_between_two_backward_passes():
    model = nn.Linear(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    loss = model(torch.ones(3, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    with fused_on_cpu(optimizer):
        optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
