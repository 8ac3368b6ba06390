"""A Qwen2 with a tied head, trained under PyTorch's two FSDPs and saved in the ways that other trainers save it."""

import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.models import Task
from tests.support.training import fit, world
from tests.support.writers import read_all

TOKENS = torch.randint(23, (2, 6), generator=torch.Generator().manual_seed(0))
STEPS = 2


def build(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen2Config(vocab_size=23, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    model = Qwen2ForCausalLM(config)
    model.register_buffer("scale", torch.rand(3))
    return model


def loss(model):
    tokens = TOKENS.to(next(model.parameters()).device)
    return model(tokens, labels=tokens, use_cache=False).loss


def optimizer_for(model, rate=0.01, decay=0.1):
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-3, weight_decay=decay)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, STEPS + 1], 0.5)


def trained(model, steps=STEPS):
    optimizer, scheduler = optimizer_for(model)
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model, optimizer, scheduler


class CarriesOn(Task):
    def __init__(self, **settings):
        super().__init__(build(seed=1))
        self.settings = settings

    def loss(self, batch):
        return loss(self.net)

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_for(self.net, **self.settings)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def assert_carries_on(strategy, notices=(), rate=5.0, **settings):
    """Two more steps, with the checkpoint's rate and decay, must end where four of plain PyTorch do."""
    run = fit(partial(CarriesOn, rate=rate, decay=0.7), strategy, max_steps=STEPS + 2, max_epochs=-1, **settings)
    assert len(run.model.losses) == 2 and run.notices == list(notices)
    expected = trained(build(), STEPS + 2)[0].state_dict()
    torch.testing.assert_close(run.model.net.state_dict(), expected, rtol=0, atol=1e-5, check_device=False)


def under_fsdp2(mesh=None):
    model = build()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=mesh) if mesh else init_device_mesh("cpu", (world()[1],))
    if "tensor" in (mesh.mesh_dim_names or ()):
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer.mlp, mesh["tensor"], plan)
        mesh = mesh["shard"]
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return trained(model)


def under_fsdp1(mesh=False, **settings):
    policy = ModuleWrapPolicy({type((model := build()).model.layers[0])})
    settings |= {"device_mesh": init_device_mesh("cpu", (world()[1],))} if mesh else {}
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **settings)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return trained(model)


def verl_job(ranks, size, version, **settings):
    """The calls and the names of verl's `FSDPCheckpointManager`."""

    def save():
        with warnings.catch_warnings(action="ignore"):
            model, optimizer, scheduler = (under_fsdp1 if version == 1 else under_fsdp2)(**settings)
            (folder := Path(f"saved/global_step_{STEPS}/actor")).mkdir(parents=True, exist_ok=True)
            extra = {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()[:64].clone()}}
            for name, saved in (
                ("model", model.state_dict()),
                ("optim", optimizer.state_dict()),
                ("extra_state", extra),
            ):
                torch.save(saved, folder / f"{name}_world_size_{size}_rank_{dist.get_rank()}.pt")

    ranks.run(size, save)
    Path("saved/latest_checkpointed_iteration.txt").write_text(str(STEPS))


def dcp_job(ranks):
    def save():
        model, optimizer, scheduler = under_fsdp2()
        weights, named = get_state_dict(model, optimizer)
        flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))[1]
        schedule = {"scheduler": scheduler.state_dict()}
        layouts = {
            "tutorial": {"app": {"model": weights, "optim": named} | schedule},
            "by position": {"net": weights, "opts": [optimizer.state_dict()]} | schedule,
            "titan/step-2": weights
            | {"optimizer": flat, "lr_scheduler": {"last_epoch": STEPS}, "train_state": {"step": torch.tensor(STEPS)}},
            "two": {"actor": weights, "actor_optim": named} | schedule,
        }
        critic, its_optimizer, _ = under_fsdp2()
        loss(critic).backward()
        its_optimizer.step()
        layouts["two"] |= zip(("critic", "critic_optim"), get_state_dict(critic, its_optimizer), strict=True)
        for name, layout in layouts.items():
            dcp.save(layout, checkpoint_id=name)
        dcp.save(layouts["tutorial"], checkpoint_id="no collectives", use_collectives=False)

    ranks.run(3, save)


def accelerate_job(ranks):
    """Accelerate chooses FSDP only on an accelerator. Told that it has, it saves as it does there."""

    def save():
        from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
        from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

        accelerator = Accelerator(cpu=True)
        model, optimizer, scheduler = under_fsdp2()
        accelerator._models, accelerator._optimizers, accelerator._schedulers = [model], [optimizer], [scheduler]
        accelerator.state.distributed_type = DistributedType.FSDP
        for name, kind in (("full", "FULL_STATE_DICT"), ("sharded", "SHARDED_STATE_DICT")):
            accelerator.state.fsdp_plugin = plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type=kind
            )
            accelerator.save_state(name)
        save_fsdp_model(plugin, accelerator, model, "per rank", use_dcp=False)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, "per rank", use_dcp=False)

    ranks.run(2, save)


def expected_state():
    """As `read_all`, from plain PyTorch."""
    model, optimizer, _ = trained(build())
    return model.state_dict(), {name: optimizer.state[weight] for name, weight in model.named_parameters()}


def assert_holds_the_run(state):
    """State by position is in the model's order."""
    (weights, moments), expected = read_all(state), expected_state()
    moments = moments if state.optimizers[0].has_names else dict(zip(expected[1], moments.values(), strict=True))
    torch.testing.assert_close((weights, moments), expected, rtol=1e-4, atol=1e-6)
    (model := build(seed=1)).load_state_dict(weights)
    torch.testing.assert_close(model(TOKENS).logits, trained(build())[0](TOKENS).logits)
    assert state.step == STEPS
