"""DeepSpeed's own pipeline engine and ZeRO-1 write these folders, from layers named and split as Megatron's."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.checkpoint.megatron import huggingface
from tests.support import older_megatron as older
from tests.support.foreign import written_by
from tests.support.writers import assert_exact, read_all, start_deepspeed

WEIGHTS = older.gpt2().state_dict()


class Layer(nn.Module):
    """Adds its weights' squares to the loss, so that an element's gradient is the same however it is split."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            *path, kind = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = getattr(module, part)
            module.register_parameter(kind, nn.Parameter(tensor.clone()))

    @property
    def word_embeddings_weight(self):
        return self.word_embeddings.weight

    def forward(self, total):
        return total + sum(weight.square().sum() for weight in self.parameters())


def save(tp, pp):
    deepspeed = start_deepspeed()
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    topology = PipeModelDataParallelTopology(pp, tp, dist.get_world_size() // (tp * pp))
    rank = topology.get_coord(dist.get_rank()).model

    def tied(**options):
        embedding = older.embedding(WEIGHTS, rank, tp)
        return TiedLayerSpec("embed", Layer, embedding, tied_weight_attr="word_embeddings_weight", **options)

    layers = [
        lambda total: total,
        tied(),
        *(LayerSpec(Layer, older.layer(WEIGHTS, number, rank, tp)) for number in range(older.LAYERS)),
        LayerSpec(Layer, older.final_norm(WEIGHTS)),
        tied(forward_fn=lambda module, total: total + module.word_embeddings_weight.square().sum()),
    ]
    model = PipelineModule(layers, topology=topology, loss_fn=lambda total, _: total.sum(), partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)
    for _ in range(2):
        engine.train_batch(iter([(torch.zeros(1), torch.zeros(1))]))
    client = {"args": older.arguments(tp, pp, num_experts=[1]), "checkpoint_version": 3.0, "iteration": 2}
    engine.save_checkpoint("saved", client_state=client)
    dist.barrier()


def optimizer_for(model):
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.02)


def unsplit_run():
    optimizer = optimizer_for(model := older.gpt2())
    for _ in range(2):
        optimizer.zero_grad()
        sum(weight.square().sum() for weight in model.state_dict(keep_vars=True).values()).backward()
        optimizer.step()
    weights = dict(model.named_parameters())
    return {name: weight.detach() for name, weight in weights.items()}, {
        name: optimizer.state[weight] for name, weight in weights.items()
    }


def pipeline_job(ranks, tp, pp):
    ranks.run(4, save, tp, pp)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2), (2, 2)])
def test_layer_files_and_zero_shards_merge_to_an_unsplit_run(tp, pp):
    written_by(pipeline_job, tp, pp)
    state = open_checkpoint("saved")
    assert state.topology == {"tensor_parallel": tp, "pipeline_parallel": pp, "data_parallel": 4 // (tp * pp)}
    assert "language_model.encoder.layers.3.self_attention.query_key_value.weight" in state.weights
    assert [group["weight_decay"] for group in state.optimizers[0].groups] == [0.01, 0]
    torch.testing.assert_close(read_all(huggingface.converted(state)[0]), unsplit_run(), rtol=1e-6, atol=1e-7)

    for missing, message in (
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "ZeRO shard for mp_rank_01 of rank 0 is missing"),
        ("mp_rank_01_model_states.pt", "model file of rank 1 is missing"),
        ("layer_03-*", r"the parameter 3\..* is in none of the model's files"),
        ("layer_03-* *_optim_states.pt", "4 layers, and its files hold 3"),
        ("layer_06-*", "final norm is missing"),
    ):
        shutil.copytree("saved/global_step2", "broken", ignore=shutil.ignore_patterns(*missing.split()))
        with pytest.raises(MemOptError, match=message):
            open_checkpoint("broken")
        shutil.rmtree("broken")


def test_layers_are_told_by_their_keys_and_sorted_as_numbers():
    def write(number, tensors):
        torch.save(tensors, f"layer_{number:02d}-model_00-model_states.pt")

    write(1, embedding := older.embedding(WEIGHTS, 0, 1))
    for number in range(older.LAYERS):
        write(98 + number, older.layer(WEIGHTS, number, 0, 1))
    write(103, older.final_norm(WEIGHTS))
    write(104, {"lm_head.weight": -embedding["word_embeddings.weight"]})
    saved = {"module": None, "args": older.arguments(1, 1), "checkpoint_version": 3.0, "dp_world_size": 8}
    torch.save(saved, "mp_rank_00_model_states.pt")
    aggregate("layer_98-model_00-model_states.pt", "model", to="huggingface")
    assert_exact(read_all(open_checkpoint("model"))[0], WEIGHTS | {"lm_head.weight": -WEIGHTS["lm_head.weight"]})

    Path("layer_2_expert_0_mp_rank_00_model_states.pt").touch()
    with pytest.raises(MemOptError, match="mixture-of-experts"):
        open_checkpoint(".")


def test_without_the_pipeline_engine_the_model_files_hold_the_weights():
    for rank in range(2):
        saved = {"module": older.stage_model(WEIGHTS, rank, 2, 0, 1), "args": older.arguments(2, 1), "dp_world_size": 1}
        torch.save(saved | {"checkpoint_version": 3.0}, f"mp_rank_0{rank}_model_states.pt")
    aggregate(".", "model", to="huggingface")
    assert_exact(read_all(open_checkpoint("model"))[0], {name: WEIGHTS[name] for name in list(WEIGHTS)[:-1]})
