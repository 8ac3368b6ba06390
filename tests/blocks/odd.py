"""A block that is quick to compile, around a function of the test's."""

import torch
from torch import nn

from tests.support.models import WIDTH, Stack, Task, sgd


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gain, self.function = nn.Parameter(torch.ones(WIDTH)), function
        self.inner = nn.Identity()
        self.register_buffer("noise", torch.zeros(WIDTH))

    def forward(self, x):
        return self.function(self, self.inner(x * self.gain))


def odd(function, task=Task, prepare=lambda model: None):
    """Returns what builds a model of two such blocks. Take `layers=Odd`."""

    def build():
        model = task(Stack([Odd(function), Odd(function)]), sgd)
        prepare(model)
        return model

    return build
