"""ORTTrainer's files. Its sharding writer needs NCCL, so these are built from a description of the format."""

import importlib
import os
import sys
import types
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from tests.support.writers import assert_exact, read_all, write_ort_flat, write_ort_hdf5

generator = torch.Generator().manual_seed(0)
SHAPES = {
    "embed.weight": (37, 11),
    "Stepper.bias": (5,),
    "a/b_view_finder": (9, 31),
    "head_fp16.w": (3, 50),
    "frozen": (4,),
}
WEIGHTS = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
MOMENTS = {name: tuple(torch.randn(2, *shape, generator=generator)) for name, shape in list(SHAPES.items())[:-1]}
EXPECTED = (
    WEIGHTS,
    {
        name: {"exp_avg": first, "exp_avg_sq": second, "step": torch.tensor(3.0)}
        for name, (first, second) in MOMENTS.items()
    },
)
KINDS = pytest.mark.parametrize(
    ("size", "mixed", "lamb"), [(1, False, False), (3, False, True), (3, True, False), (12, True, True)]
)


@KINDS
def test_hdf5(size, mixed, lamb):
    write_ort_hdf5("step1_rank{rank}.ort.pt", WEIGHTS, MOMENTS, size, mixed=mixed, lamb=lamb)
    assert_exact(read_all(open_checkpoint(".")), EXPECTED)
    write_ort_hdf5("step0_rank{rank}.ort.pt", WEIGHTS, MOMENTS, size, steps=0)
    state = open_checkpoint(f"step1_rank{size // 2}.ort.pt")
    assert_exact(read_all(state), EXPECTED)
    assert (state.step, state.trainer["user_dict"]) == (3, {"epoch": 7})


@KINDS
def test_flat(size, mixed, lamb):
    write_ort_flat("ORT_checkpoint", WEIGHTS, MOMENTS, size, mixed=mixed, lamb=lamb)
    for path in (".", f"ORT_checkpoint.ZeRO.0.{size - 1}.ort.pt"):
        assert_exact(read_all(open_checkpoint(path)), EXPECTED)


@pytest.mark.parametrize(
    ("write", "target", "name"), [(write_ort_hdf5, "{rank}.h5", "{}.h5"), (write_ort_flat, "x", "x.ZeRO.{}.2.ort.pt")]
)
def test_a_replica_that_differs_and_a_missing_rank_are_named(write, target, name):
    write(target, WEIGHTS | {"frozen": torch.zeros(4)}, MOMENTS, 3)
    other = Path(name.format(1)).read_bytes()
    write(target, WEIGHTS, MOMENTS, 3)
    Path(name.format(1)).write_bytes(other)
    with pytest.raises(MemOptError, match=f"frozen should be the same in .* and {name.format(1)}"):
        aggregate(name.format(0), "merged.ckpt")
    Path(name.format(1)).unlink()
    with pytest.raises(MemOptError, match="rank 1 is missing"):
        open_checkpoint(name.format(0))


SPLIT = {  # each weight's shape, its flag, and the strides of its split
    "embed": ((21, 8), -1, 1),
    "qkv.weight": ((8, 24), 0, 3),
    "qkv.bias": ((24,), 0, 3),
    "square": ((8, 8), 1, 1),
    "up.weight": ((8, 32), 0, 1),
    "up.bias": ((32,), 0, 1),
    "down": ((32, 8), 1, 1),
}


def write_horizontal(whole, data_size, *, mixed, suffixed):
    """Two horizontal ranks, each a ZeRO group. `whole[name]` is a weight with its two moments."""
    for h in range(2):
        local = dict(whole)
        for name, (_, flag, strides) in SPLIT.items():
            if flag >= 0:
                axis = 1 if flag else -1
                local[name] = torch.cat([part.chunk(2, axis)[h] for part in whole[name].chunk(strides, axis)], axis)
        weights, moments = {name: all[0] for name, all in local.items()}, {name: all[1:] for name, all in local.items()}
        write_ort_hdf5(f"{{rank}}_{h}.h5", weights, moments, data_size, mixed=mixed)
        for d in range(data_size):
            with h5py.File(f"{d}_{h}.h5", "a") as file:
                for key, value in {
                    "world_rank": 2 * d + h,
                    "world_size": 2 * data_size,
                    "horizontal_parallel_size": 2,
                }.items():
                    file[f"trainer_options/{key}"][()] = value
                for name, (shape, flag, _) in SPLIT.items():
                    if flag < 0:
                        continue
                    if suffixed and name in file["partition_info"]:
                        for group in ("partition_info", "optimizer"):
                            file[group].move(name, f"{name}_{'row' if flag else 'column'}_rank_{h}")
                    file["partition_info"].pop(name, None)
                    file[f"partition_info/{name}/original_dim"] = shape
                    file[f"partition_info/{name}/megatron_row_partition"] = [flag]


@pytest.mark.parametrize(("data_size", "mixed", "suffixed"), [(1, False, False), (3, False, True), (3, True, False)])
def test_data_parallel_pieces_join_before_horizontal_ones(data_size, mixed, suffixed):
    whole = {name: torch.randn(3, *shape, generator=generator) for name, (shape, _, _) in SPLIT.items()}
    write_horizontal(whole, data_size, mixed=mixed, suffixed=suffixed)
    for splits, name in (
        ({"qkv.weight": "1:1,1,1"}, "qkv.bias"),
        ({"qkv.bias": "0:1,1,1"}, "qkv.weight"),
    ):  # no file records the strides
        with pytest.raises(MemOptError, match=f"how {name} .* Give a rule"):
            open_checkpoint(".", splits=splits)
    weights, moments = read_all(open_checkpoint(".", splits={"qkv.*": "-1:1,1,1"}))
    actual = {
        name: torch.stack([weights[name], moments[name]["exp_avg"], moments[name]["exp_avg_sq"]]) for name in weights
    }
    assert_exact(actual, whole)


def virtual(file):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("secret", "x", (4,))
    file.create_virtual_dataset("model/full_precision/x", layout)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda file: file.update({"model/x": h5py.ExternalLink("secret", "/x")}), "is a link"),
        (lambda file: file.create_dataset("model/x", (4,), "u1", external=[("secret", 0, 4)]), "outside"),
        (virtual, "outside"),
        (lambda file: file.create_dataset("user_data", (1 << 40,), np.float32), "has no data"),
        (lambda file: file.update({"model/loop": file["model"]}), "contain themselves"),
    ],
)
def test_hdf5_that_points_elsewhere_or_promises_too_much(add, message):
    write_ort_hdf5("{rank}.h5", WEIGHTS, MOMENTS, 1)
    with h5py.File("0.h5", "a") as file:
        add(file)
    with pytest.raises(MemOptError, match=message):
        open_checkpoint("0.h5")


@pytest.fixture
def merger(monkeypatch):
    if "ORT_1_16" not in os.environ:
        pytest.skip("set ORT_1_16 to an unzipped wheel of onnxruntime-training 1.16.3")
    package = types.ModuleType("old_ort")  # its checkpoint module alone, without the runtime
    package.__path__ = [os.environ["ORT_1_16"] + "/onnxruntime/training"]
    monkeypatch.setitem(sys.modules, "old_ort", package)
    return importlib.import_module("old_ort.checkpoint")


def test_horizontal_files_against_onnx_runtimes_own_merger(merger):
    whole = {name: torch.randn(3, *shape, generator=generator) for name, (shape, _, _) in SPLIT.items()}
    write_horizontal(whole, 1, mixed=False, suffixed=False)
    theirs = merger.aggregate_checkpoints(["0_0.h5", "0_1.h5"], pytorch_format=False)
    weights, moments = read_all(open_checkpoint(".", splits={"qkv.*": -1}))  # it knows nothing of strides
    for name, weight in weights.items():
        assert_exact(weight, torch.as_tensor(theirs["model"]["full_precision"][name]))
        assert_exact(moments[name]["exp_avg"], torch.as_tensor(theirs["optimizer"][name]["Moment_1"]))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("lamb", [False, True])
def test_against_onnx_runtimes_own_merger(mixed, lamb, merger):
    # Its patterns are too loose for the names above.
    weights, moments = (
        {f"w{index}": value for index, value in enumerate(table.values())} for table in (WEIGHTS, MOMENTS)
    )

    write_ort_hdf5("{rank}.h5", weights, moments, 3, mixed=mixed, lamb=lamb)
    theirs = merger.aggregate_checkpoints([f"{rank}.h5" for rank in range(3)], pytorch_format=False)
    ours = read_all(open_checkpoint("0.h5"))
    assert_exact(ours[0], {name: torch.as_tensor(value) for name, value in theirs["model"]["full_precision"].items()})
    for name, entries in ours[1].items():
        assert_exact(
            [entries["exp_avg"], entries["exp_avg_sq"]],
            [torch.as_tensor(theirs["optimizer"][name][f"Moment_{n}"]) for n in "12"],
        )

    write_ort_flat("x", weights, moments, 3, mixed=mixed, lamb=lamb)
    theirs = merger._CombineZeroCheckpoint([f"x.ZeRO.{rank}.2.ort.pt" for rank in range(3)]).aggregate_checkpoints()
    ours = read_all(open_checkpoint("x.ZeRO.0.2.ort.pt"))
    assert_exact(ours[0], {name: theirs[name] for name in weights})
    for name, entries in ours[1].items():
        assert_exact([entries["exp_avg"], entries["exp_avg_sq"]], [theirs[f"Moment_{n}_{name}"] for n in "12"])
