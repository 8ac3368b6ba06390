"""Makes a model of odd blocks from a seed, and compares how it trains with plain Lightning.

python -m tests.blocks.generator --seeds 0 1000 --engine torch
"""

import argparse
import logging
import random
import warnings
from collections import Counter
from types import SimpleNamespace

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.device import random_state
from tests.support.training import make_trainer, on_runtime

WIDTH = 8
MODES = ("off", "selective", "layer")
COUNTS = {"calls": 0}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad


def attention(block, h, dropout=0.0):
    heads = block.side(h).unflatten(-1, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def entropy(block, h):
    future = torch.ones(h.size(1), h.size(1), dtype=torch.bool, device=h.device).triu(1)
    weights = (h @ h.mT).masked_fill(future, -torch.inf).softmax(-1)
    block.logged = torch.special.entr(weights).sum(-1).mean()
    return weights @ h


def experts(block, h):
    tokens, output = h.flatten(0, 1), h.new_zeros(h.size(0) * h.size(1), WIDTH)
    for number, expert in enumerate((block.side, block.other)):
        if len(rows := ((tokens[:, 0] > 0) == number).nonzero()[:, 0]):
            output.index_add_(0, rows, expert(tokens[rows]))
    return output.view_as(h)


def overwriting_a_slice(block, h):
    h = h.clone()
    h[..., :3] *= 2
    return h


def auxiliary(block, h):
    block.auxiliary = block.other(h).square().mean()
    return h


def collected(block, h):
    block.features.append(h)
    return h.sin()


def counter(block, h):
    block.calls += 1
    return h * (1 + block.calls % 2)


def held_counter(block, h):
    block.state.calls += 1
    return h * min(1.0, block.state.calls / 3)


def global_counter(block, h):
    COUNTS["calls"] += 1
    return h.roll(COUNTS["calls"], -1)


def moving_average(block, h):
    with torch.no_grad():
        block.average.lerp_(h.mean((0, 1)), 0.5)
    return (h - block.average).tanh()


def rebound_average(block, h):
    block.average = 0.5 * (block.average + h.detach().mean((0, 1)))
    return h * block.average


def plain_tensor(block, h):
    block.state.total += 0.25
    return (h + block.state.total).sin()


def array(block, h):
    block.state.array += 0.25
    return h * float(block.state.array[0])


def shrinking_weight(block, h):
    block.gain.data.mul_(0.9)
    return h * block.gain


def unused_draw(block, h):
    torch.randn_like(h)
    return F.dropout(h, 0.2)


STEPS = {
    # Operators
    "linear": lambda block, h: block.side(h),
    "gelu": lambda block, h: F.gelu(h),
    "gate": lambda block, h: F.silu(block.side(h)) * block.other(h),
    "softmax": lambda block, h: h.softmax(1),
    "layer norm": lambda block, h: block.norm(h),
    "rms norm": lambda block, h: h * (h.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * block.gain,
    "convolution": lambda block, h: block.convolution(h.mT).mT,
    "cumulative": lambda block, h: h.cumsum(1) / h.size(1),
    "in place": lambda block, h: block.side(h).relu_(),
    "float64": lambda block, h: h.double().sin().float(),
    "detached": lambda block, h: h + block.other(h).detach(),
    "attention": attention,
    "own checkpoint": lambda block, h: checkpoint(lambda y: F.dropout(y.sin(), 0.3), h, use_reentrant=False),
    # Layouts
    "batch norm": lambda block, h: block.statistics(h.mT).mT,
    "transposed": lambda block, h: h.transpose(0, 1).contiguous().tanh().transpose(0, 1),
    "strided": lambda block, h: torch.cat([h[..., 1::2], -h[..., ::2]], -1),
    "expanded": lambda block, h: h + h.mean(1, keepdim=True).expand_as(h),
    "slice written": overwriting_a_slice,
    # Side effects, and Python state
    "entropy": entropy,
    "auxiliary": auxiliary,
    "collected": collected,
    "counter": counter,
    "held counter": held_counter,
    "global counter": global_counter,
    "schedule": lambda block, h: h * block.state.factor,
    "moving average": moving_average,
    "rebound average": rebound_average,
    "plain tensor": plain_tensor,
    "array": array,
    "shrinking weight": shrinking_weight,
    "hooked": lambda block, h: block.hooked(h),
    # Random sources
    "dropout": lambda block, h: F.dropout(h, 0.3, block.training),
    "attention dropout": lambda block, h: attention(block, h, 0.2),
    "noise": lambda block, h: h + 0.1 * torch.randn_like(h),
    "unused draw": unused_draw,
    "python float": lambda block, h: h * random.uniform(0.5, 1.5),
    "python integer": lambda block, h: h.roll(random.randint(0, 3), 1),
    "numpy": lambda block, h: h * np.random.uniform(0.5, 1.5),
    "own generator": lambda block, h: h * torch.rand(WIDTH, generator=block.state.torch).to(h.device),
    "own python": lambda block, h: h * block.state.python.uniform(0.5, 1.5),
    "own numpy": lambda block, h: h * block.state.numpy.uniform(0.5, 1.5),
    # Custom autograd functions
    "reversal": lambda block, h: Reversal.apply(h),
    "cube": lambda block, h: Cube.apply(h.tanh()),
    "exponential": lambda block, h: Exponential.apply(h.tanh()),
    # Branches
    "branch": lambda block, h: block.side(h) if h.flatten()[0] > 0 else h.sin(),
    "item": lambda block, h: h / (1 + h.abs().max().item()),
    "boolean index": lambda block, h: h * (1 + h[h > 0].sum().tanh()),
    "experts": experts,
    "skipped": lambda block, h: h if random.random() < 0.5 else block.other(h),
}
# These leave a block whole for Dynamo, so that an engine's own code gets most of the trials.
PLAIN = [*STEPS][:21]
PLAIN += ["moving average", "dropout", "attention dropout", "noise", "reversal", "cube", "exponential"]

SECOND_RESULTS = {
    "none": lambda block, h, y: None,
    "repeated": lambda block, h, y: y,
    "view": lambda block, h, y: y[..., :4],
    "middle": lambda block, h, y: h,
    "own weights": lambda block, h, y: block.unused(h),
    "singular": lambda block, h, y: (h * 0).sqrt(),  # a zero gradient gives NaN
    "indices": lambda block, h, y: y.argmax(-1),
}


class Block(nn.Module):
    def __init__(self, steps, second):
        super().__init__()
        self.steps, self.second = [STEPS[name] for name in steps], SECOND_RESULTS[second]
        self.first, self.last, self.side, self.other, self.unused, self.hooked = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )
        self.norm, self.statistics = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.convolution, self.gain = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("average", torch.ones(WIDTH))
        self.calls, self.features, self.auxiliary, self.logged = 0, [], None, None
        self.state = SimpleNamespace(calls=0, factor=1.0, total=torch.zeros(()), array=np.ones(2))
        self.state.torch, self.state.python = torch.Generator().manual_seed(1), random.Random(2)
        self.state.numpy = np.random.default_rng(3)

    def forward(self, x):
        h = self.first(x)
        for step in self.steps:
            h = step(self, h)
        y = x + self.last(h)
        return y, self.second(self, h, y)


class Model(L.LightningModule):
    """Records what each step gave."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        steps = choose.choices(choose.choice([PLAIN, [*STEPS]]), k=choose.randint(1, 4))
        second = choose.choice([*SECOND_RESULTS])
        self.use = choose.choice(["once", "once", "once", "twice", "penalty", "retained", "hook on the result"])
        if self.use == "penalty" and "attention" in steps:  # PyTorch's fused kernel has no second derivative
            self.use = "once"
        self.counts_extras = [choose.random() < 0.4 for _ in range(3)]
        self.sizes = [(choose.randint(2, 4), choose.randint(3, 6)) for _ in range(3)]
        self.description = f"{steps}, second result {second}, used {self.use}, extras {self.counts_extras}"
        self.second, self.hooked, self.record = second, [], []
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(steps, second) for _ in range(2))
        for block in self.blocks if "hooked" in steps else ():
            block.hooked.register_forward_pre_hook(lambda module, args: (args[0].tanh(),))
            block.hooked.register_forward_hook(lambda module, args, output: self.hooked.append(output.square().mean()))

    def body(self, x, with_extras):
        loss = 0
        for block in self.blocks:
            x, second = block(x)
            if self.use == "hook on the result":
                x.register_hook(lambda grad: grad * 2)
            extras = [block.auxiliary, *block.features, *self.hooked, None if self.second == "singular" else second]
            self.record.append((len(extras), block.logged and block.logged.detach()))
            if with_extras:
                loss += sum(extra.float().square().mean() for extra in extras if extra is not None)
            block.features.clear()
            self.hooked.clear()
        return loss + x.square().mean()

    def training_step(self, batch, index):
        for block in self.blocks:
            block.state.factor = 1 / (1 + index)
        x = self.embed(batch)
        loss = self.body(x, self.counts_extras[index])
        if self.use == "twice":
            loss = loss + self.body(x[:2, :2], with_extras=False)
        elif self.use == "penalty":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        elif self.use == "retained":
            loss.backward(retain_graph=True)
        self.record.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.record.append(
            {name: weight.grad.clone() for name, weight in self.named_parameters() if weight.grad is not None}
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, weight_decay=0.1)

    def outcome(self):
        states = [
            [block.calls, state.calls, state.total, state.array, state.python.random(), state.numpy.random()]
            for block in self.blocks
            for state in [block.state]
        ]
        streams = [random_state(), *(block.state.torch.get_state() for block in self.blocks)]
        return [self.record, self.state_dict(), states, streams, COUNTS["calls"], random.random(), np.random.random()]


def trained(seed, strategy):
    L.seed_everything(seed, verbose=False)
    COUNTS["calls"] = 0
    model = Model(seed)
    batches = DataLoader([torch.randn(*size, WIDTH) for size in model.sizes], batch_size=None)
    make_trainer(strategy).fit(model, batches)
    return model.outcome()


def compare(seed, **options):
    """Asserts that the seed's model trains as in plain Lightning, and returns the report."""
    try:
        expected = trained(seed, "auto")
    except RuntimeError as error:  # some overwrite what autograd has saved, or derive fused attention twice
        assert "inplace operation" in str(error) or "attention_backward is not implemented" in str(error)
        return None
    model = Model(seed)
    if (model.second, model.use, options.get("engine")) == ("view", "hook on the result", "ort"):
        options["engine"] = "auto"  # an engine that is named keeps such a block, as docs/engine.md says
    strategy = on_runtime(**options)
    try:
        torch.testing.assert_close(
            trained(seed, strategy), expected, rtol=2e-3, atol=2e-5, equal_nan=True
        )  # a few diverge
    except Exception as error:
        error.add_note(f"Seed {seed} with {options}: {model.description}")
        raise
    return strategy.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--engine", nargs="+", default=["auto", "ort", "torch"], help="taken in turn")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed in range(*args.seeds):
        engine, mode = args.engine[seed // 3 % len(args.engine)], MODES[seed % 3]
        try:
            report = compare(seed, engine=engine, recompute="layer" if (engine, mode) == ("torch", "off") else mode)
        except Exception as error:
            counts["failed"] += 1
            print("FAILED", *getattr(error, "__notes__", [seed]), type(error).__name__, str(error)[:400], flush=True)
            continue
        counts[f"on {report.layers[0].engine}" if report else "refused by plain Lightning"] += 1
        if report and report.layers[0].engine != engine != "torch":
            print(seed, engine, mode, report.layers[0].engine, report.layers[0].fallback, flush=True)
    print(dict(counts))
    raise SystemExit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
