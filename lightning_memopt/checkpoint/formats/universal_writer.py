"""Writes a DeepSpeed Universal checkpoint, which DeepSpeed's engine loads at any ZeRO stage and world size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint import folders, torch_writer
from lightning_memopt.checkpoint.atomic import atomic_write, duplicate
from lightning_memopt.checkpoint.formats.deepspeed_model import model_file
from lightning_memopt.checkpoint.formats.deepspeed_universal import LATEST, MOMENTS, SETTINGS_FILE
from lightning_memopt.checkpoint.state import IMPLEMENTATION, LogicalState, step_count
from lightning_memopt.checkpoint.tensors import Cast, StoredTensor
from lightning_memopt.errors import CheckpointError, listed

_DEEPSPEED_VERSION = "0.20.3"  # whose layout this is; the engine refuses a file without one


@dataclass
class _Group:
    settings: dict[str, Any]
    names: list[str]
    step: int


class Universal:
    """Lays out a state with at most one optimizer, whose parameters have names. Raises if DeepSpeed cannot take it."""

    def __init__(self, state: LogicalState) -> None:
        self._state = state
        self._moments = state.optimizers[0].state if state.optimizers else {}
        _require_adam(state)
        saved = [group for optimizer in state.optimizers for group in optimizer.groups if group["params"]]
        self._groups = [  # DeepSpeed drops empty groups too
            _Group(
                {key: value for key, value in group.items() if key not in IMPLEMENTATION},
                group["params"],
                max(self._steps(group["params"]), default=state.step or 0),
            )
            for group in saved
        ]
        trained = {state.weights[name]: name for name in self._moments}
        self._aliases = {
            name: trained[tensor]
            for name, tensor in state.weights.items()
            if tensor in trained and tensor.numel and name not in self._moments
        }
        covered = {*self._moments, *self._aliases}
        self._untrained = {name: tensor for name, tensor in state.weights.items() if name not in covered}
        self._files = self._parameter_files()

    @property
    def nbytes(self) -> int:
        tensors = [file["param"] for file in self._files.values() if isinstance(file, dict)]
        return sum(tensor.nbytes for tensor in (*tensors, *set(self._untrained.values())))

    def caveats(self) -> list[str]:
        """Returns a sentence for each thing that DeepSpeed's engine will not restore."""
        messages = []
        untrained = [name for name, tensor in self._untrained.items() if tensor.dtype.is_floating_point]
        if self._groups and untrained:
            messages.append(
                f"Of {listed(untrained)}, which have no optimizer state, DeepSpeed loads the buffers but no frozen "
                f"weights. Build the model with those, or load them from `module` in {model_file(0)}."
            )
        if any(len(self._steps(group.names)) > 1 for group in self._groups):
            messages.append("DeepSpeed has one step count for a group, so each parameter gets its group's highest.")
        return messages

    def write(self, destination: Path, progress: Callable[[int], Any]) -> None:
        files = self._files | {SETTINGS_FILE: self._settings(), model_file(0): self._model()}
        with folders.atomic_folder(destination, LATEST) as staged, self._state._checksums.deferred():
            inner = staged / folders.TAG
            for name, saved in files.items():
                with atomic_write(inner / name) as file:
                    torch_writer.save_as_read(saved, file, progress)
            # Stage 3 looks for the same file under another name.
            duplicate(inner / model_file(0), inner / f"zero_pp_rank_0_{model_file(0)}")
            with atomic_write(staged / LATEST) as file:
                file.write(folders.TAG.encode())

    def _steps(self, names: Iterable[str]) -> set[int]:
        saved = (self._moments.get(name, {}) for name in names)
        return {int(step_count(entries["step"])) for entries in saved if "step" in entries}

    def _parameter_files(self) -> dict[str, Any]:
        weights = self._state.weights
        files: dict[str, Any] = {}
        if not self._groups:  # nothing tells parameters from buffers
            floats = {name: tensor for name, tensor in weights.items() if tensor.dtype.is_floating_point}
            return {_path(name, "fp32"): _in_float32(tensor) for name, tensor in floats.items()}
        for group in self._groups:
            for name in filter(weights.__contains__, group.names):
                # One without state is frozen, or has had no gradient yet. In that case DeepSpeed asks for its files.
                zeros = _Zeros(weights[name].shape)
                files[_path(name, "fp32")] = _in_float32(weights[name])
                files[_path(name, "step")] = step_count(group.step)
                for key in MOMENTS:
                    files[_path(name, key)] = _in_float32(self._moments.get(name, {}).get(key, zeros))
        return files

    def _settings(self) -> dict[str, Any]:
        groups = [group.settings | {"params": [index]} for index, group in enumerate(self._groups)]
        # Stage 3 gives the first group's settings to all groups, so it gets only those on which they agree.
        common = {
            key: value
            for key, value in (self._groups[0].settings if self._groups else {}).items()
            if all(repr(group.settings.get(key)) == repr(value) for group in self._groups)
        }
        # It also gives all groups one step object. As a tensor, each group's update would count for all of them.
        as_step = step_count if len(groups) == 1 else int
        steps = {index: {"step": as_step(group.step)} for index, group in enumerate(self._groups)}
        return {
            "ds_version": _DEEPSPEED_VERSION,
            "param_groups": groups,
            "optimizer_state_dict": {"state": steps, "param_groups": [common]},
        }

    def _model(self) -> dict[str, Any]:
        state, step = self._state, self._state.step or 0
        [scheduler, *_] = state.trainer.get("lr_schedulers") or [{}]
        return state.trainer | {
            "module": self._untrained | state.extra_state,
            "buffer_names": list(self._untrained),
            "param_shapes": [
                {name: state.weights[name].shape for name in group.names if name in self._moments}
                for group in self._groups
            ],
            "shared_params": self._aliases,
            "optimizer": None,
            # The position, as DeepSpeed's schedulers and as PyTorch's call it.
            "lr_scheduler": {"last_batch_iteration": step - 1, "last_epoch": step} | scheduler,
            "global_steps": step,
            "skipped_steps": 0,
            "dp_world_size": 1,
            "mp_world_size": 1,
            "ds_version": _DEEPSPEED_VERSION,
        }


class _Zeros(StoredTensor):
    def __init__(self, shape: torch.Size) -> None:
        self.shape, self.dtype = shape, torch.float32

    def read_flat(self, start: int, stop: int) -> torch.Tensor:
        return torch.zeros(stop - start, dtype=self.dtype, device="cpu")


def _require_adam(state: LogicalState) -> None:
    for optimizer in state.optimizers:
        keys = {frozenset(entries) - {"step"} for entries in optimizer.state.values()}
        if keys != {frozenset(MOMENTS)}:
            raise CheckpointError(
                f"A Universal checkpoint holds Adam's {' and '.join(MOMENTS)}, and this optimizer has "
                f"{listed(sorted(frozenset().union(*keys))) or 'no state'}. Pass --no-optimizer for the weights alone."
            )
        for name, entries in optimizer.state.items():
            weight = state.weights.get(name)
            if weight is None or any(getattr(entries[key], "shape", None) != weight.shape for key in MOMENTS):
                raise CheckpointError(f"The optimizer has moments for {name}, and no weight has their name and shape.")


def _path(name: str, part: str) -> str:
    if name in ("", ".", "..") or any(letter in name for letter in "/\\\0"):
        raise CheckpointError(f"DeepSpeed keeps each parameter in a folder of its name, which {name!r} cannot be.")
    return f"zero/{name}/{part}.pt"


def _in_float32(tensor: StoredTensor) -> dict[str, StoredTensor]:
    return {"param": tensor if tensor.dtype == torch.float32 else Cast(tensor, torch.float32)}
