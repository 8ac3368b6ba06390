"""Nothing holds a whole checkpoint."""

import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning import Callback
from torch import nn

from lightning_memopt.checkpoint import aggregate, reshard, tensors
from tests.support.megatron_core import LLAMA
from tests.support.models import Task, tokens
from tests.support.training import fit, zero

pytestmark = pytest.mark.slow

LARGEST = 4 * 500 * 1000
WEIGHTS = 60 * LARGEST


def private_bytes():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return 1024 * int(line.split()[1])


@contextmanager
def growth():
    """Yields a list, which afterwards holds how far private memory rose."""
    result, done, start = [0], threading.Event(), private_bytes()

    def watch():
        while not done.wait(0.002):
            result[0] = max(result[0], private_bytes() - start)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield result
    finally:
        done.set()
        watcher.join()


class Wide(Task):
    def __init__(self):
        super().__init__(nn.ModuleList(nn.Linear(500, 1000, bias=False) for _ in range(60)))

    def loss(self, batch):
        return sum(layer(torch.ones(500)).square().mean() for layer in self.net)


class Resuming(Callback):
    def on_fit_start(self, trainer, model):
        self.watching = growth()
        self.result = self.watching.__enter__()

    def on_train_start(self, trainer, model):
        self.watching.__exit__(None, None, None)


@pytest.mark.exhaustive
@pytest.mark.cpu
def test_saving_merging_and_resuming_stay_near_a_ranks_share(ranks, backends):
    def save(sharded):
        trainer = fit(Wide, zero(3, sharded_checkpoints=sharded), tokens()[:1]).trainer
        with growth() as grown:
            trainer.save_checkpoint("sharded.ckpt" if sharded else "single.ckpt")
        return grown[0]

    def merge():
        with growth() as grown:
            aggregate("sharded.ckpt", "merged.ckpt")
        return grown[0]

    def resume():
        from unittest import mock

        read, count = tensors.InFile.read_flat, []
        with mock.patch.object(
            tensors.InFile, "read_flat", lambda *args: count.append((flat := read(*args)).nbytes) or flat
        ):
            fit(Wide, zero(3), tokens()[:1], ckpt_path="sharded.ckpt", max_epochs=2, callbacks=[watch := Resuming()])
        return watch.result[0], sum(count)

    ranks.close()  # fresh processes have no freed memory to hide growth in
    assert max(ranks.run(4, save, False)) < 16 * LARGEST  # the file is 180 times as large
    ranks.run(4, save, True)
    ranks.close()
    assert ranks.run(1, merge)[0] < 6 * LARGEST
    for grown, read in ranks.run(3, resume):
        assert grown < (2 * WEIGHTS / 3 + 8 * LARGEST if backends == "deepspeed" else WEIGHTS)  # of 3 x WEIGHTS
        assert read < 1.02 * WEIGHTS  # a third of the weights and of each moment


def test_stacked_megatron_layers_and_experts_are_read_one_at_a_time(ranks):
    def save():
        in_a_layer = {"self_attention.linear_proj": (500, 500), "self_attention.linear_qkv": (1500, 500)}
        in_a_layer |= {"input_layernorm": (500,), "pre_mlp_layernorm": (500,), "mlp.router": (15, 500)}
        in_a_layer |= {"mlp.experts.experts.linear_fc1": (15, 1000, 500)}
        in_a_layer |= {"mlp.experts.experts.linear_fc2": (15, 500, 500)}
        shapes = {f"decoder.layers.{name}.weight": (3, *shape) for name, shape in in_a_layer.items()}
        shapes |= {"embedding.word_embeddings.weight": (128, 500), "decoder.final_layernorm.weight": (500,)}
        args = LLAMA | {"num_layers": 3, "num_query_groups": 4, "num_attention_heads": 4, "vocab_size": 128}
        args |= {"moe_router_topk": 2, "untie_embeddings_and_output_weights": False}
        saved = {name: torch.ones(shape) for name, shape in shapes.items()}
        saved["common_state/shard_0_1"] = [{"args": args}]  # as in 0.19
        dcp.save(saved, checkpoint_id="saved", planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
        Path("saved/metadata.json").write_text('{"sharded_backend": "torch_dist"}')

    def convert():
        with growth() as grown:
            aggregate("saved", "merged.ckpt")
            aggregate("saved", "model", to="huggingface")
            reshard("saved", "resharded", tp=2, pp=3)
        return grown[0]

    ranks.run(1, save)
    ranks.close()
    assert ranks.run(1, convert)[0] < 12 * LARGEST  # the largest stack is 45 times that
