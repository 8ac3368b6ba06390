"""The `*_model_states.pt` files of a DeepSpeed folder, which ZeRO and Universal checkpoints share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import checked_shape, inside, reading, require_ranks
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.plain import bounded, loaded, mapped
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, step_count
from lightning_memopt.checkpoint.tensors import StoredTensor, joined, leading
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError

Shapes = dict[str, tuple[int, ...]]

_OLD_PREFIX = "_forward_module."
_DEEPSPEEDS_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"),
    *("universal_checkpoint_info", "sparse_tensor_module_names", "csr_tensor_module_names"),
}
_UNSUPPORTED = {
    "*expert*_model_states.pt": "mixture-of-experts layouts",
    "expp_rank_*": "mixture-of-experts layouts",
    "layer_*-model_states.pt": "pipeline-parallel layouts",
    "offloaded_tensors": "checkpoints that keep their state in NVMe swap files",
}


def model_file(tensor_rank: int) -> str:
    """Its name before stage 3."""
    return f"mp_rank_{tensor_rank:02d}_model_states.pt"


def rank_files(folder: Path, kind: str, tensor_rank: int = 0) -> list[tuple[int, Path]]:
    """The files of one kind, "model" or "optim", in the order of their data-parallel ranks."""
    pattern = re.compile(rf"(?:bf16_)?zero_pp_rank_(\d+)_?mp_rank_{tensor_rank:02d}_?{kind}_states\.pt")
    matches = (pattern.fullmatch(path.name) for path in folder.iterdir())
    return sorted((int(match[1]), inside(folder, match[0])) for match in matches if match)


def flat_groups(param_shapes: Any) -> list[Shapes]:
    """For each flat group, its parameters in order."""
    groups = [param_shapes] if isinstance(param_shapes, dict) else param_shapes
    return [{name: checked_shape(shape) for name, shape in group.items()} for group in groups]


class ModelFiles:
    """Those of one rank of a tensor-parallel group, whose size the caller must know."""

    def __init__(self, folder: Path, tensor_rank: int = 0, tensor_size: int = 1) -> None:
        for pattern, what in _UNSUPPORTED.items():
            if any(folder.glob(pattern)):
                raise CheckpointError(f"{what} are not supported.")
        by_rank = rank_files(folder, "model", tensor_rank)
        self.is_stage_3 = bool(by_rank)
        self.paths = [path for _, path in by_rank] or [inside(folder, model_file(tensor_rank))]
        if not self.paths[0].exists():
            raise CheckpointError(
                f"the model file of rank {tensor_rank} is missing ({model_file(tensor_rank)}, or one per rank)."
            )
        self.files = [torch_reader.load(path) for path in self.paths]
        self.first: dict[str, Any] = self.files[0]
        if self.first.get("mp_world_size", 1) != tensor_size:
            raise CheckpointError("tensor- and pipeline-parallel layouts are not supported without their split rules.")
        self.world_size: int = self.first["dp_world_size"]
        if self.is_stage_3:
            require_ranks([rank for rank, _ in by_rank], self.world_size, "model file")
        for path, file in zip(self.paths, self.files, strict=True):
            with reading(path):
                if any(file.get(key) != self.first.get(key) for key in ("global_steps", "param_shapes")):
                    raise CheckpointError(f"it is from another save than {self.paths[0].name}.")

    def shapes(self, fallback: Any = None) -> list[Shapes]:
        """The oldest releases keep them in the optimizer's file."""
        return flat_groups(self.first.get("param_shapes") or fallback)

    def optimizer_groups(
        self, saved: list[dict[str, Any]] | None, shapes: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """At stage 3 a group lists its sub-groups; before that, each is one flat group."""
        saved = loaded(bounded(saved)) or [{} for _ in shapes]
        groups = []
        for index, group in enumerate(saved):
            names = [name for flat in (group["params"] if self.is_stage_3 else [index]) for name in shapes[flat]]
            if not self.is_stage_3 and self._zero_config().get("round_robin_gradients"):
                dealt = sorted(range(len(names)), key=lambda position: position % self.world_size)
                names = [name for _, name in sorted(zip(dealt, names, strict=True))]
            settings = {key: value for key, value in group.items() if not key.startswith("_ds_")}
            groups.append({**settings, "params": names})
        return groups

    def assemble(
        self,
        format: str,
        masters: Mapping[str, StoredTensor],
        optimizer: OptimizerState | None,
        zero: Mapping[str, Any],
    ) -> LogicalState:
        """Adds buffers, frozen weights and ties to the trained weights. `zero` is rank 0's optimizer dict."""
        known = {**self.frozen(), **masters}
        client = {key: value for key, value in self.first.items() if key not in _DEEPSPEEDS_KEYS}
        if optimizer:
            _move_steps_out_of_groups(optimizer)
        absent: list[str] = []
        if "token" in lightning.own_section(client):
            state_dict = _as_we_saved_it(client, known, optimizer)
        else:
            state_dict, absent = self._state_dict(known)
            if "pytorch-lightning_version" in client:
                state_dict = _without_old_prefix(state_dict, optimizer)
                absent = [name.removeprefix(_OLD_PREFIX) for name in absent]
            _add_loss_scale(client, zero.get("loss_scaler"))
        stage = zero.get("zero_stage", 1 if zero else 0)
        return LogicalState.of(
            format,
            state_dict,
            client,
            optimizers=[optimizer] if optimizer and optimizer.groups else [],
            step=client.get("global_step", self.first.get("global_steps")),
            topology={
                "world_size": self.world_size,
                "zero_stage": stage.args[0] if isinstance(stage, StandIn) else stage,
            },
            absent=absent,
        )

    def _zero_config(self) -> dict[str, Any]:
        config = self.first.get("ds_config")
        return config.get("zero_optimization", {}) if isinstance(config, dict) else {}

    def frozen(self) -> dict[str, StoredTensor]:
        frozen: dict[str, StoredTensor] = {}
        for name, shape in (self.first.get("frozen_param_shapes") or {}).items():
            flat = joined([file["frozen_param_fragments"][name] for file in self.files], name)
            frozen[name] = leading(flat, checked_shape(shape), name)
        return frozen

    def _state_dict(self, known: dict[str, StoredTensor]) -> tuple[dict[str, Any], list[str]]:
        module = self.first["module"]
        for alias, owner in dict(self.first.get("shared_params") or {}).items():
            if owner in known:
                known[alias] = known[owner]
        if not self.is_stage_3:  # older releases list no ties, but tied weights share their storage
            by_storage = {module[name]: tensor for name, tensor in known.items() if name in module}
            tensors = {name: value for name, value in module.items() if isinstance(value, StoredTensor)}
            return {**module, **{name: by_storage.get(value, value) for name, value in tensors.items()}, **known}, []
        buffers = set(self.first["buffer_names"])
        absent = [
            name
            for name, value in module.items()
            if name not in known and name not in buffers and isinstance(value, StoredTensor) and value.numel <= 1
        ]
        return {**{name: value for name, value in module.items() if name not in absent}, **known}, absent


def _move_steps_out_of_groups(optimizer: OptimizerState) -> None:
    """Some fused optimizers count steps per group."""
    for group in optimizer.groups:
        if (step := group.pop("step", None)) is not None:
            for name in filter(optimizer.state.__contains__, group["params"]):
                optimizer.state[name].setdefault("step", step_count(step))


def _as_we_saved_it(client: dict[str, Any], known: Mapping[str, StoredTensor], optimizer: OptimizerState | None) -> Any:
    """Our own folders keep the checkpoint as hooks left it, with a marker wherever a weight was."""
    section = client[lightning.KEY]
    prefix = section.pop("token") + ":"

    def resolve(value: Any) -> Any:
        return known[value.removeprefix(prefix)] if isinstance(value, str) and value.startswith(prefix) else value

    state_dict, groups = mapped(section.pop("state_dict"), resolve), section.pop("param_groups")
    client.update(mapped(client, resolve))
    if optimizer:
        optimizer.groups = loaded(bounded(groups))
    return state_dict


def _without_old_prefix(state_dict: dict[str, Any], optimizer: OptimizerState | None) -> dict[str, Any]:
    """Before Lightning 2.1 a wrapper stood between DeepSpeed and the LightningModule."""
    if not all(name.startswith(_OLD_PREFIX) for name in state_dict):
        return state_dict
    if optimizer:
        optimizer.state = {name.removeprefix(_OLD_PREFIX): entries for name, entries in optimizer.state.items()}
        for group in optimizer.groups:
            group["params"] = [name.removeprefix(_OLD_PREFIX) for name in group["params"]]
    return {name.removeprefix(_OLD_PREFIX): value for name, value in state_dict.items()}


def _add_loss_scale(client: dict[str, Any], scaler: Any) -> None:
    """In the form that Lightning's mixed-precision plugin loads."""
    if isinstance(scaler, StandIn) and scaler.name.endswith(".DynamicLossScaler"):
        saved = scaler.attributes
        client["MixedPrecision"] = {
            "scale": float(saved["cur_scale"]),
            "growth_factor": float(saved["scale_factor"]),
            "backoff_factor": 1 / saved["scale_factor"],
            "growth_interval": saved["scale_window"],
            "_growth_tracker": (saved["cur_iter"] - saved["last_overflow_iter"] - 1) % saved["scale_window"],
        }
