"""Checkpoints from other writers: DeepSpeed itself, and files laid out as ORTTrainer's."""

import math
import pickle
import sys
from unittest import mock

import h5py
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from tests.support.models import Stack, Task, tokens
from tests.support.training import world

BATCHES = tokens([(12, 8)] * 3)


class Assorted(Task):
    """Two pairs of tied weights, frozen ones, one of a single element, buffers, two groups and a warm-up."""

    def __init__(self):
        super().__init__(Stack(tied=True))
        blocks = self.net.blocks
        blocks[2].up.weight = blocks[1].up.weight
        blocks[0].down.requires_grad_(False)
        self.net.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)

    def loss(self, batch):
        self.seen += 1
        return super().loss(batch) * self.net.gain[0]

    forward = loss

    def configure_optimizers(self):
        matrices = [weight for weight in self.parameters() if weight.ndim > 1]
        others = [weight for weight in self.parameters() if weight.ndim <= 1]
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 0.02, eps=1e-3)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


def start_deepspeed():
    import deepspeed

    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None  # of an earlier test's process group
    deepspeed.zero.Init.param_id = 0
    with mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None):  # a minute to compile
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def save_with_deepspeed(folder, stage, *, steps=3, seed=0, zero=None, client_state=None, tag=None, **config):
    """On each rank: trains `Assorted` with bare DeepSpeed, and has DeepSpeed save it."""
    deepspeed = start_deepspeed()
    rank, size = world()
    torch.manual_seed(seed)
    model = Assorted()
    both = model.configure_optimizers()
    small = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 1000)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "memory_efficient_linear": False, **small, **(zero or {})},
        **config,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=both["optimizer"], config=config)
    for number, module in enumerate(model.modules()):
        module.ds_id = number  # the processes have different pasts
    for batch in BATCHES[:steps]:
        engine.backward(engine({key: value[rank::size] for key, value in batch.items()}))
        engine.step()
        both["lr_scheduler"]["scheduler"].step()
    engine.save_checkpoint(folder, tag, client_state=client_state or {})
    engine.destroy()
    dist.barrier()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


def deepspeed_job(ranks, size, *args, **kwargs):
    """For `written_by`."""
    ranks.run(size, save_with_deepspeed, *args, **kwargs)


def to_universal(inner, destination):
    """Runs DeepSpeed's converter in this process."""
    from deepspeed.checkpoint import ds_to_universal

    arguments = ["--input_folder", str(inner), "--output_folder", str(destination)]
    with mock.patch.object(sys, "argv", ["", *arguments, "--num_extract_workers", "1", "--num_merge_workers", "1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def ort_pieces(shapes, size):
    """For each rank, the flat range of each weight that it owns under ORT's ZeRO-1."""
    total, alignment = sum(map(math.prod, shapes.values())), 32 * size
    share = (total + alignment - total % alignment) // size
    owned, offset = [{} for _ in range(size)], 0
    for name, shape in shapes.items():
        for rank in range(size):
            start, stop = max(rank * share - offset, 0), min((rank + 1) * share - offset, math.prod(shape))
            if start < stop:
                owned[rank][name] = slice(start, stop)
        offset += math.prod(shape)
    return owned


def write_ort_hdf5(pattern, weights, moments, size, *, mixed=False, lamb=False, steps=3):
    """`moments[name]` is a pair. Names without one are frozen."""
    owned = ort_pieces({name: weights[name].shape for name in moments}, size)
    for rank in range(size):
        with h5py.File(str(pattern).format(rank=rank), "w") as file:
            options = {"mixed_precision": mixed, "zero_stage": 1, "world_rank": rank, "world_size": size}
            options |= {"optimizer_name": b"LambOptimizer" if lamb else b"AdamOptimizer"}
            for key, value in (options | {"data_parallel_size": size, "horizontal_parallel_size": 1}).items():
                file[f"trainer_options/{key}"] = value
            file["train_step_info/step"] = file["train_step_info/optimization_step"] = steps
            file["user_dict"] = pickle.dumps({"epoch": 7}).hex()
            file.create_group("partition_info")
            if lamb:
                file["optimizer/shared_optimizer_state/Step"] = np.array([steps + 1])
            for name, weight in weights.items():
                part = owned[rank].get(name)
                is_cut = part is not None and part.stop - part.start < weight.numel()
                if not mixed or part or name not in moments:
                    file[f"model/full_precision/{name}"] = (
                        weight.flatten()[part] if is_cut and mixed else weight
                    ).numpy()
                if is_cut:
                    file[f"partition_info/{name}/original_dim"] = list(weight.shape)
                    file[f"partition_info/{name}/megatron_row_partition"] = [-1]
                for key, moment in zip(("Moment_1", "Moment_2"), moments[name], strict=True) if part else ():
                    file[f"optimizer/{name}/{key}"] = (moment.flatten()[part] if is_cut else moment).numpy()
                if part and not lamb:
                    file[f"optimizer/{name}/Update_Count"] = np.array([steps + 1])


def write_ort_flat(prefix, weights, moments, size, *, mixed=False, lamb=False, steps=3):
    owned = ort_pieces({name: weights[name].shape for name in moments}, size)
    for rank in range(size):
        model = {"Step": torch.tensor([steps + 1])} if lamb else {}
        for name, weight in weights.items():
            part = owned[rank].get(name)
            is_cut = part is not None and part.stop - part.start < weight.numel()
            view = f"_view_{int(part.start > 0)}" if is_cut else ""
            if mixed and name in moments:
                model[f"{name}_fp16"] = weight.half()
            if mixed and is_cut:
                model[name + view] = weight.flatten()[part].clone()
            elif not mixed or part or name not in moments:
                model[name] = weight
            for key, moment in zip(("Moment_1", "Moment_2"), moments[name], strict=True) if part else ():
                model[f"{key}_{name}{view}"] = moment.flatten()[part].clone() if is_cut else moment
            if part and not lamb:
                model[f"Update_Count_{name}{view}"] = torch.tensor([steps + 1])
        # These files are from before PyTorch 1.6.
        torch.save({"model": model}, f"{prefix}.ZeRO.{rank}.{size - 1}.ort.pt", _use_new_zipfile_serialization=False)


def read_all(state):
    """The weights, and the first optimizer's state by name."""
    moments = state.optimizers[0].state if state.optimizers else {}
    return (
        {name: tensor.read() for name, tensor in state.weights.items()},
        {
            name: {key: value.read() if hasattr(value, "read") else value for key, value in entries.items()}
            for name, entries in moments.items()
        },
    )


def state_of(run):
    """As `read_all`, from a run of plain Lightning."""
    optimizer = run.trainer.optimizers[0]
    moments = {
        name: optimizer.state[weight] for name, weight in run.model.named_parameters() if weight in optimizer.state
    }
    return dict(run.model.state_dict()), moments


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
