"""A replay repeats the first run, or it is found out."""

import gc
import itertools
import os
import weakref

import pytest
import torch

from lightning_memopt import MemOptError
from lightning_memopt.blocks.fingerprint import Fingerprint
from tests.blocks.odd import Odd, odd
from tests.support.models import Task, tokens
from tests.support.training import fit, fit_like_plain, on_runtime
from tests.trainer.test_memory_budget import budget, modes, peak_with, small  # noqa: F401


def layer(**options):
    return on_runtime(**{"engine": "torch", "recompute": "layer", "layers": Odd} | options)


def out_of_reach(block, h):
    """Depends on a counter in the environment, which nothing rewinds."""
    os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
    return (h + calls * (calls > int(os.environ.get("QUIET_CALLS", 0)))).sin()


@pytest.mark.parametrize("recompute", ["selective", "layer"])
def test_a_replay_that_starts_to_differ_in_a_later_step_is_an_error_that_names_the_block(recompute):
    os.environ["QUIET_CALLS"] = "8"
    fit(odd(out_of_reach), layer(recompute=recompute), tokens()[:2])
    os.environ["CALLS"] = "0"
    with pytest.raises(MemOptError, match=r'net\.blocks\.1 cannot be recomputed.*other values.*recompute="off"'):
        fit(odd(out_of_reach), layer(recompute=recompute), tokens()[:3])


@pytest.mark.usefixtures("small")
def test_under_a_budget_the_step_in_which_it_starts_runs_again():
    def drifting(block, h):
        shift = int.from_bytes(os.urandom(2)) / 1e4 * ("DRIFTS" in os.environ)
        return (h + shift).sin().sin().sin().sin()

    def prepare(model):
        model.net.blocks.extend(Odd(lambda block, h: (h + 1 + 1).sin().sin().sin().sin()) for _ in range(6))
        model.on_train_batch_end = lambda outputs, batch, index: index == 3 and os.environ.update(DRIFTS="1")

    build, batches = odd(drifting, prepare=prepare), tokens([(8, 64)] * 5)
    run = fit(build, budget(0.7 * peak_with(build, batches, layers=Odd), layers=Odd), batches)
    assert len(run.model.losses) == 5 and any("other values" in str(each.fallback) for each in run.report.layers)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("source", ["entropy", "iterator"])
def test_a_budget_plans_around_a_block_that_cannot_be_replayed(source):
    def chain(block, h):
        shift = block.counter and (next(block.counter) if source == "iterator" else int.from_bytes(os.urandom(2)) / 1e4)
        return (h + (shift or 0)).sin().sin().sin().sin()

    def prepare(model):
        model.net.blocks.extend(Odd(chain) for _ in range(4))
        for index, block in enumerate(model.net.blocks):
            block.counter = None if index else itertools.count()

    build, batches = odd(chain, prepare=prepare), tokens([(8, 64)] * 3)
    ends = [
        peak_with(odd(lambda block, h: h.sin().sin().sin().sin(), prepare=prepare), batches, layers=Odd, recompute=mode)
        for mode in ("layer", "off")
    ]
    run = fit(build, budget(sum(ends) / 2, layers=Odd), batches)
    assert modes(run)[0] == "off" != modes(run)[1] and "not recomputed, as" in run.report.layers[0].fallback
    assert run.trainer.strategy.report().predicted_peak <= run.report.memory_budget


def test_a_hook_acts_once_and_one_that_the_forward_depends_on_is_replayed(tmp_path):
    def prepare(model):
        log = (tmp_path / "log").open("w", buffering=1)
        first, second = model.net.blocks
        first.inner.register_forward_hook(lambda module, args, output: print(output.exp().shape, file=log))
        first.inner.register_forward_hook(lambda module, args, output: output.sin())
        first.stored, second.stored = {"scale": 1}, {}
        second.inner.register_forward_hook(lambda module, args, output: second.stored.update(scale=output.cos()))

    fit_like_plain(odd(lambda block, h: (h * block.stored["scale"]).tanh(), prepare=prepare), layer())
    assert len((tmp_path / "log").read_text().splitlines()) == len(tokens())


@pytest.mark.parametrize("options", [{}, {"engine": "auto", "recompute": "off"}])
def test_a_saved_buffer_that_is_overwritten_is_named_and_trains_as_in_plain_lightning(options):
    class Twice(Task):
        def loss(self, batch):
            return super().loss(batch) + super().loss(batch)

    build = odd(lambda block, h: h * block.noise.data.normal_(), Twice)
    [notice] = fit_like_plain(build, layer(**options), tokens()[:2]).notices
    assert "`noise` of block net.blocks.1 was overwritten" in notice


def test_a_logged_result_does_not_keep_every_earlier_step_alive():
    inputs = []

    def logging(block, h):
        block.logged = h.exp().sum()
        return h.tanh()

    def prepare(model):
        model.net.embed.register_forward_hook(lambda module, args, x: inputs.append(weakref.ref(x.untyped_storage())))

    run = fit(odd(logging, prepare=prepare), layer())
    gc.collect()
    assert run.model.net.blocks[0].logged.grad_fn and [each() for each in inputs[:-1]] == [None] * 3


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[..., :200]])
def test_a_fingerprint_shows_one_changed_token_or_two_swapped_ones(layout):
    values = torch.randn(8, 512, 256, generator=torch.Generator().manual_seed(0))
    changed, swapped = values.clone(), values.clone()
    changed[5, 300] *= 0.5
    swapped[0, [1, 2]] = values[0, [2, 1]]
    expected = Fingerprint([layout(values)])
    verdicts = [bool(expected.differs_from(Fingerprint([layout(each)]))) for each in (values.clone(), changed, swapped)]
    assert verdicts == [False, True, True]
