"""The real megatron-core on CPU: it builds, trains, saves and loads the models that the readers are checked against.

The folder names and the dict around `model` imitate Megatron-LM's training script, which the package lacks.
"""

import queue
import warnings
from argparse import Namespace
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.support.models import Task

LLAMA = {
    "num_layers": 4,
    "hidden_size": 16,
    "ffn_hidden_size": 24,
    "num_attention_heads": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 4,
    "swiglu": True,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-5,
    "add_bias_linear": True,
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "max_position_embeddings": 16,
    "vocab_size": 50,
    "make_vocab_size_divisible_by": 8,
    "untie_embeddings_and_output_weights": True,
    "transformer_impl": "local",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
GPT2 = LLAMA | {
    "group_query_attention": False,
    "num_query_groups": 1,
    "num_attention_heads": 4,
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "untie_embeddings_and_output_weights": False,
}
MIXTRAL = LLAMA | {
    "num_layers": 2,
    "add_bias_linear": False,
    "num_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 12,
}
QWEN3_MOE = MIXTRAL | {"qk_layernorm": True, "moe_router_pre_softmax": True, "moe_layer_freq": [0, 1]}
TOKENS = torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(0))
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}


def shared_fixtures():
    folder = Path(__file__).parents[3] / "shared/fixtures/megatron-core"
    if not folder.is_dir():
        pytest.skip("needs shared/fixtures/megatron-core beside the repository")
    return folder


@pytest.fixture(scope="module")
def closing_ranks(ranks):
    """megatron-core changes a process for good, so no later test gets these."""
    yield
    ranks.close()


def arguments(settings, tp=1, pp=1, vpp=None):
    multiple = settings["make_vocab_size_divisible_by"] * tp
    return Namespace(
        **settings,
        padded_vocab_size=-(-settings["vocab_size"] // multiple) * multiple,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vpp,
    )


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


@contextmanager
def running(args):
    """On each rank. Yields megatron-core's `parallel_state`."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing.strategies import filesystem_async
        from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
        from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

        stack.enter_context(mock.patch.multiple(torch.cuda, synchronize=lambda: None, current_device=lambda: "cpu"))
        stack.enter_context(mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: nullcontext()))
        # Its own queue starts a process that takes seconds to import PyTorch, and outlives the test.
        stack.enter_context(mock.patch.object(filesystem_async, "_get_write_results_queue", queue.Queue))
        stack.enter_context(mock.patch.object(moe_utils, "te_general_gemm", None, create=True))  # left undefined
        stack.enter_context(mock.patch.object(grouped_gemm_util, "assert_grouped_gemm_is_available"))  # for a forward
        stack.enter_context(_CudaIsCpu())
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=vars(args).get("expert_model_parallel_size", 1),
            expert_tensor_parallel_size=vars(args).get("expert_tensor_parallel_size"),
        )
        stack.callback(parallel_state.destroy_model_parallel)
        yield parallel_state
        dist.barrier()


def build(args):
    """This rank's chunks, one for each virtual stage."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    given = vars(args)
    dtype = torch.bfloat16 if given.get("bf16") else torch.float32
    same = {name: value for name, value in given.items() if name in TransformerConfig.__dataclass_fields__}
    config = TransformerConfig(
        **same
        | {
            "num_query_groups": args.num_query_groups if args.group_query_attention else None,
            "gated_linear_unit": args.swiglu,
            "activation_func": F.silu if args.swiglu else F.gelu,
            "layernorm_epsilon": args.norm_epsilon,
            "num_moe_experts": given.get("num_experts"),
            "use_cpu_initialization": True,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
        }
    )
    stage, stages = parallel_state.get_pipeline_model_parallel_rank(), args.pipeline_model_parallel_size
    virtual = args.virtual_pipeline_model_parallel_size or 1
    return [
        GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, args.normalization, vp_stage=chunk if virtual > 1 else None),
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (stages - 1, virtual - 1),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_base=args.rotary_base,
            rope_scaling=given.get("use_rope_scaling", False),
            rope_scaling_factor=given.get("rope_scaling_factor", 8),
            seq_len_interpolation_factor=given.get("rotary_seq_len_interpolation_factor"),
            vp_stage=chunk if virtual > 1 else None,
        ).to(dtype)
        for chunk in range(virtual)
    ]


def randomize(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(float(weight.detach().mean().round()), 0.2)


def logits(model):
    length = TOKENS.shape[1]
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(TOKENS, torch.arange(length).expand_as(TOKENS), hidden, runtime_gather_output=True)


def loss(all_logits):
    """Over the real tokens, which is all that a model without padding has."""
    return F.cross_entropy(all_logits[:, :-1, :50].flatten(0, 1).float(), TOKENS[:, 1:].flatten().to(all_logits.device))


class CarriesOn(Task):
    """For a Hugging Face model. All of its optimizer's settings are to come from Megatron."""

    def loss(self, batch):
        return loss(self.net(TOKENS.to(self.device)).logits)

    def configure_optimizers(self):
        groups = [[weight for weight in self.parameters() if (weight.ndim > 1) == decays] for decays in (False, True)]
        return torch.optim.AdamW([{"params": group} for group in groups], lr=5.0)


def optimizer_for(chunks, args, *, bucket_size=None):
    """Megatron's own, with its own groups."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    distributed, bf16 = (vars(args).get(name, False) for name in ("use_distributed_optimizer", "bf16"))
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=distributed, bucket_size=bucket_size, overlap_grad_reduce=bool(bucket_size)
    )
    wrapped = [DistributedDataParallel(chunk.config, ddp, chunk) for chunk in chunks]
    config = OptimizerConfig(
        lr=ADAM["lr"],
        adam_eps=ADAM["eps"],
        weight_decay=ADAM["weight_decay"],
        decoupled_lr=vars(args).get("decoupled_lr"),
        clip_grad=0.0,
        bf16=bf16,
        params_dtype=chunks[0].config.params_dtype,
        use_distributed_optimizer=distributed,
    )
    optimizer = get_megatron_optimizer(config, wrapped)
    for group in optimizer.param_groups:
        group.update(lr=group["max_lr"], weight_decay=group["weight_decay"] * group["wd_mult"])  # as its scheduler does
    return optimizer


def step_on_own_weights(chunks, optimizer):
    """A gradient that depends on its own element alone gives the same moments in every topology."""
    for chunk in chunks:
        for weight in chunk.parameters():
            weight.main_grad.copy_(weight.detach() * 2)
    optimizer.step()


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        for weight in model.parameters():
            weight.main_grad.zero_()
        losses.append(loss(logits(model)))
        losses[-1].backward()
        optimizer.step()
    return [value.item() for value in losses]


def live_state(model, optimizer):
    """As `read_all`, from a model with an optimizer that is not distributed. Padding is cut off this rank's rows."""
    from megatron.core import parallel_state

    def real(name, tensor):
        is_vocabulary = tensor.ndim and ("word_embeddings" in name or "output_layer" in name)
        before = parallel_state.get_tensor_model_parallel_rank() * len(tensor) if is_vocabulary else 0
        return tensor[: max(50 - before, 0)].detach() if is_vocabulary else tensor.detach()

    masters = {name: getattr(weight, "main_param", weight) for name, weight in model.named_parameters()}
    return (
        {name: real(name, master) for name, master in masters.items()},
        {
            name: {key: real(name, value) for key, value in optimizer.optimizer.state[master].items()}
            for name, master in masters.items()
        },
    )


def outer(args, step):
    return {"args": args, "checkpoint_version": 3.0, "iteration": step}


def rank_folder(root, args, step):
    from megatron.core import parallel_state

    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" * (args.pipeline_model_parallel_size > 1)
    if vars(args).get("expert_model_parallel_size", 1) > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return Path(root, f"iter_{step:07d}", name)


def save_ranks(root, args, chunks, optimizer=None, step=1):
    from megatron.core import parallel_state

    (folder := rank_folder(root, args, step)).mkdir(parents=True, exist_ok=True)
    saved = outer(args, step) | ({"optimizer": optimizer.state_dict()} if optimizer else {})
    for index, chunk in enumerate(chunks):
        saved[f"model{index}" if len(chunks) > 1 else "model"] = chunk.state_dict_for_save_checkpoint()
    if optimizer and optimizer.config.use_distributed_optimizer:
        optimizer.save_parameter_state(folder / "distrib_optim.pt")
    if 0 in (parallel_state.get_data_parallel_rank(), parallel_state.get_expert_data_parallel_rank()):
        torch.save(saved, folder / "model_optim_rng.pt")
        Path(root, "latest_checkpointed_iteration.txt").write_text(str(step))


def sharded(chunks, metadata=None):
    return {f"model{index}": chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(chunks)}


def save_dist(folder, args, chunks, optimizer=None, step=1, *, with_args=True, **metadata):
    from megatron.core import dist_checkpointing, parallel_state

    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    Path(folder).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    saved = sharded(chunks, metadata)
    if optimizer:
        saved["optimizer"] = optimizer.sharded_state_dict(saved, metadata=metadata)
    dist_checkpointing.save(saved | outer(args if with_args else None, step), str(folder))


def save_start(settings):
    """On one rank: random weights, saved as `start` for any topology to load."""
    with running(args := arguments(settings)):
        randomize((chunks := build(args))[0])
        save_dist("start", args, chunks)


def load_dist(folder, chunks):
    """Megatron-Core makes every split."""
    from megatron.core import dist_checkpointing

    loaded = dist_checkpointing.load(sharded(chunks), str(folder))
    for index, chunk in enumerate(chunks):
        chunk.load_state_dict(loaded[f"model{index}"])
