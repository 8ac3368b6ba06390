"""DeepSpeed Universal checkpoints: a folder for each parameter under `zero/`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import inside
from lightning_memopt.checkpoint.formats.deepspeed_model import ModelFiles
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, step_count
from lightning_memopt.checkpoint.tensors import StoredTensor, joined

LATEST = "latest_universal"
SETTINGS_FILE = "zero/optimizer_state.pt"
MOMENTS = ("exp_avg", "exp_avg_sq")


def wrote(folder: Path) -> bool:
    return (folder / SETTINGS_FILE).is_file() or any(folder.glob("zero/*/fp32.pt"))


def read(folder: Path) -> LogicalState:
    model = ModelFiles(folder)
    shapes = model.shapes([])  # none if it has the weights alone
    zero = torch_reader.load(inside(folder, SETTINGS_FILE))

    def load(name: str, part: str) -> Any:
        return torch_reader.load(inside(folder, f"zero/{name}/{part}.pt"))

    def tensor(name: str, part: str, shape: tuple[int, ...]) -> StoredTensor:
        saved = load(name, part)  # bare and flat from stage 3
        return joined([saved["param"] if isinstance(saved, dict) else saved], f"{part} of {name}", shape)

    masters, state = {}, {}
    for index, group in enumerate(shapes):
        for name, shape in group.items():
            masters[name] = tensor(name, "fp32", shape)
            entries: dict[str, Any] = {}
            if model.is_stage_3 and "step" in (shared := zero["optimizer_state_dict"]["state"][index]):
                entries["step"] = step_count(shared["step"])
            elif inside(folder, f"zero/{name}/step.pt").exists():
                entries["step"] = step_count(load(name, "step"))
            state[name] = entries | {part: tensor(name, part, shape) for part in MOMENTS}
    optimizer = OptimizerState(model.optimizer_groups(zero["param_groups"], shapes), state)
    whole = model.assemble("DeepSpeed Universal", masters, optimizer, zero)
    return whole if "zero_stage" in zero or "partition_count" in zero else replace(whole, topology={})
