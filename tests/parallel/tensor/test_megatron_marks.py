"""A model of the real megatron-core is built as parts, and is joined and cut by the marks on its parameters."""

import pytest
import torch

from lightning_memopt import ResumeFromShards
from lightning_memopt.checkpoint import open_checkpoint
from tests.support import megatron_core as core
from tests.support.megatron_core import closing_ranks  # noqa: F401
from tests.support.models import Task, tokens
from tests.support.training import fit, loader, tensor_parallel
from tests.support.writers import read_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("closing_ranks")]

GATED = core.LLAMA | {"num_layers": 1, "num_query_groups": 4, "vocab_size": 64}
BATCHES = tokens([(4, 8)] * 3)


class Megatron(Task):
    def loss(self, batch):
        ids = batch["input_ids"]
        hidden = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        logits = self.net(ids, torch.arange(8).expand_as(ids), hidden, runtime_gather_output=True)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def train(size, strategy, destination, **settings):
    args = core.arguments(GATED, tp=size)
    with core.running(args):
        run = fit(lambda: Megatron(*core.build(args)), strategy, BATCHES, gradient_clip_val=0.3, **settings)
        run.trainer.validate(run.model, loader(BATCHES, run.trainer), verbose=False)
        run.trainer.save_checkpoint(destination)


def assert_same(path, expected):
    torch.testing.assert_close(
        read_all(open_checkpoint(path)), read_all(open_checkpoint(expected)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.cpu
def test_training_saving_and_resuming_match_one_process(ranks):
    def reference(name, epochs, **settings):
        ranks.run(1, lambda: train(1, tensor_parallel(0, 1), name, max_epochs=epochs, **settings))

    reference("start", 1)
    reference("three", 2, ckpt_path="start")
    reference("six", 3, ckpt_path="start")
    sharded = {"sharded_checkpoints": True}
    ranks.run(4, lambda: train(2, tensor_parallel(1, **sharded), "ours", ckpt_path="start", max_epochs=2))
    assert_same("ours", "three")
    ranks.run(4, lambda: train(4, tensor_parallel(0, 4), "resumed", callbacks=[ResumeFromShards("ours")]))
    assert_same("resumed", "six")
