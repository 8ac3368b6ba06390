import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_memopt.cli.main import main
from tests.checkpoint.test_files import FIXTURES
from tests.support import older_megatron as older

SHARDED, PLAIN = str(FIXTURES / "v1/zero3.ckpt"), str(FIXTURES / "v1/plain.ckpt")


def test_inspect(capsys):
    assert main(["inspect", SHARDED]) == 0
    text = capsys.readouterr().out
    assert "DeepSpeed ZeRO" in text and "world_size=2, zero_stage=3" in text and "tied to net.weight" in text

    assert main(["inspect", SHARDED, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["step"], summary["whole"], summary["tensors"]["net.weight"]["shape"]) == (3, True, [3, 5])

    shutil.copytree(SHARDED, "broken")
    next(Path("broken/checkpoint").glob("*rank_1*optim*")).unlink()
    assert main(["inspect", "broken", "--json"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert summary["whole"] is False and "rank 1" in summary["problem"]


def test_names_from_a_file_stay_text(capsys):
    torch.save({"state_dict": {"\x1b[2J": torch.ones(1)}}, "saved.ckpt")
    main(["inspect", "saved.ckpt"])
    assert "\\x1b[2J" in capsys.readouterr().out


def test_aggregate_does_not_overwrite_without_force(capsys):
    Path("out.safetensors").write_text("precious")
    assert main(["aggregate", SHARDED, "out.safetensors"]) == 2
    assert "--force" in capsys.readouterr().err and Path("out.safetensors").read_text() == "precious"
    assert main(["aggregate", SHARDED, "out.safetensors", "--force", "--dtype", "bfloat16"]) == 0
    assert "100%" in capsys.readouterr().err
    merged = safetensors.torch.load_file("out.safetensors")
    assert (merged["net.alias"].dtype, merged["seen"].dtype) == (torch.bfloat16, torch.int64)
    assert main(["aggregate", SHARDED, "out.bin"]) == 2


def test_diff(capsys):
    assert main(["diff", SHARDED, str(FIXTURES / "v1/merged.ckpt")]) == 0
    assert main(["diff", SHARDED, PLAIN, "--atol", "1e-5"]) == 0
    changed = torch.load(PLAIN)
    changed["optimizer_states"][0]["state"][1]["exp_avg"][0] += 0.5
    torch.save(changed, "changed.ckpt")
    capsys.readouterr()
    assert main(["diff", PLAIN, "changed.ckpt"]) == 1
    assert "exp_avg of parameter 1: 1 of 3 elements differ, by up to 0.5" in capsys.readouterr().out
    assert main(["diff", PLAIN, "changed.ckpt", "--weights-only"]) == 0
    assert main(["diff", PLAIN, "absent"]) == 2


def test_a_megatron_folder_is_inspected_resharded_and_exported(capsys):
    weights = older.gpt2().state_dict()
    older.write("saved", weights, 2, vocab_size=None)
    for rank in range(2):
        saved = torch.load(path := f"saved/release/mp_rank_0{rank}/model_optim_rng.pt", weights_only=False)
        torch.save(saved | {"optimizer": {"state": {}, "param_groups": [{"params": [0]}]}}, path)
    assert main(["inspect", "saved"]) == 0
    text = capsys.readouterr().out
    assert "tensor_parallel=2" in text and "cannot be read: it goes by position" in text

    command = ["reshard", "saved", "new", "--tp", "4", "--pp", "2", "--arg", "vocab_size=50", "--split", "*norm*=first"]
    assert main(command) == 2 and "--no-optimizer" in capsys.readouterr().err
    assert main([*command, "--no-optimizer"]) == 0 and len(list(Path("new").glob("*/mp_rank_*"))) == 8
    assert main(["aggregate", "new", "model", "--to", "huggingface", "--dtype", "bf16"]) == 0
    exported = safetensors.torch.load_file("model/model.safetensors")
    torch.testing.assert_close(
        exported, {name: weights[name].bfloat16() for name in list(weights)[:-1]}, rtol=0, atol=0
    )
    assert json.loads(Path("model/config.json").read_text())["dtype"] == "bfloat16"


def test_a_reader_that_stops_early_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["inspect", SHARDED]) == 141


@pytest.mark.slow
def test_the_command_imports_neither_lightning_nor_deepspeed():
    command = [
        sys.executable,
        "-X",
        "importtime",
        Path(sys.executable).with_name("memopt"),
        "aggregate",
        SHARDED,
        "out.ckpt",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in imported and not imported & {"lightning", "deepspeed", "onnxruntime", "torch._dynamo"}
