"""Compares random programs on logits with eager PyTorch. For more: `python -m tests.loss.test_generated 0 1000`."""

import random
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.loss.eager import Model, compare
from tests.support.device import DEVICE

pytestmark = [
    pytest.mark.usefixtures("_new_tensors_on_the_device"),
    pytest.mark.filterwarnings("ignore::lightning_memopt.errors.MemOptWarning"),
]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator(DEVICE).manual_seed(len(shape)))


def picks(size, *shape):
    return torch.randint(size, shape, generator=torch.Generator(DEVICE).manual_seed(size))


def written(change):
    def step(z):
        change(z := z.clone())
        return z

    return step


# Each keeps the classes last.
STEPS = {
    "cap": lambda z: (z / 2).tanh() * 2,
    "gelu": F.gelu,
    "softplus": F.softplus,
    "clamp": lambda z: z.clamp(-1, 0.8) + z / 4,
    "where": lambda z: torch.where(z > 0.1, z, z * z.detach().sigmoid()),
    "per class": lambda z: z + noise(z.shape[-1]),
    "per token": lambda z: noise(*z.shape[:-1], 1) * z,
    "masked tokens": lambda z: z * (noise(*z.shape[:-1], 1) > 0) + noise(z.shape[-1]),
    "log_softmax": lambda z: z.log_softmax(-1) + 9,
    "softmax in the middle": lambda z: z.movedim(-1, 1).contiguous().softmax(1).movedim(1, -1) * 999,
    "centred": lambda z: z - z.mean(-1, keepdim=True) / 2,
    "shift": lambda z: z[..., 1:, :] if z.shape[-2] > 1 else z,
    "every other": lambda z: z[::2],
    "flatten": lambda z: z.flatten(0, -2),
    "unsqueeze": lambda z: z[None] if z.ndim < 4 else z,
    "swap": lambda z: z.transpose(0, -2),
    "contiguous": lambda z: z.contiguous(),
    "mask": lambda z: z[noise(*z.shape[:-1]) > -1] if z[..., 0].numel() > 9 else z,
    "index": lambda z: z[picks(len(z), len(z))],
    "classes": lambda z: z[..., 3:-2],
    "every other class": lambda z: z[..., 1::2],
    "listed classes": lambda z: z[..., picks(z.shape[-1], z.shape[-1] // 2)],
    "rotated": lambda z: torch.cat([z[1:], z[:1].sin()]),
    "halves": lambda z: torch.cat(z.chunk(2, -2)[::-1], -2),
    "with the first": lambda z: z - z[:1] / 3,
    "mixture": lambda z: torch.stack([z, z.cos()]).logsumexp(0),
    "scaled in place": written(lambda z: z.mul_(1.5).add_(1)),
    "a view written": written(lambda z: z[-1:].sigmoid_()),
    "a class written": written(lambda z: z[..., 2].fill_(1.5)),
    "flipped": lambda z: z.flip(0),  # which needs the values
}
ENDS = {
    "cross_entropy": lambda z, y: F.cross_entropy(z.movedim(-1, 1), y.where(y % 3 > 0, -100), reduction="sum") / 99,
    "unreduced": lambda z, y: F.cross_entropy(z.flatten(0, -2), y.flatten(), reduction="none", label_smoothing=0.2),
    "gather": lambda z, y: z.log_softmax(-1).gather(-1, y[..., None]),
    "logsumexp": lambda z, y: z.logsumexp(-1),
    "entropy": lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "mean": lambda z, y: z.square().mean(),
    "max": lambda z, y: (z + noise(z.shape[-1])).max(-1).values,
    "amax": lambda z, y: (z + noise(z.shape[-1])).amax(-1),
    "topk": lambda z, y: (z.detach() + noise(z.shape[-1])).topk(2).indices / 999.0,
    "class": lambda z, y: z[..., 4],
    "var": lambda z, y: z.var(-1),
}


def check(seed):
    choose = random.Random(seed)
    steps = choose.choices([*STEPS], k=choose.randint(1, 4))
    ends = [(choose.randint(0, len(steps)), choose.choice([*ENDS])) for _ in range(choose.randint(0, 2))]
    ends.append((len(steps), choose.choice([*ENDS])))

    def program(z, _):
        values = [z]
        for step in steps:
            values.append(STEPS[step](values[-1]))
        results = [ENDS[end](own := values[at], picks(own.shape[-1], *own.shape[:-1])) for at, end in ends]
        return sum((result * (noise(*result.shape) + 1)).mean() for result in results)

    print(seed, steps, ends)
    (_, reason), _ = compare(program, model=Model().double(), tolerance=1e-7, steps=1 + (seed % 4 == 0))
    assert reason is None or "flipped" in steps or "too many times" in reason, reason


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_the_values_and_gradients_of_pytorch(seed):
    check(seed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
