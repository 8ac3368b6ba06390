"""What the two formats of ONNX Runtime's ORTTrainer have in common: ZeRO-1 pieces and replicas, rank by rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint.replicas import Replicated
from lightning_memopt.checkpoint.state import OptimizerState, step_count
from lightning_memopt.checkpoint.tensors import StoredTensor, joined
from lightning_memopt.errors import CheckpointError

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
MOMENTS = {"Moment_1": "exp_avg", "Moment_2": "exp_avg_sq"}


@dataclass
class Gathered:
    """One tensor, as the files have it: either flat pieces in the order of their ranks, or whole copies."""

    pieces: list[StoredTensor] = field(default_factory=list)
    copies: list[tuple[Path, StoredTensor]] = field(default_factory=list)

    def add(self, path: Path, tensor: StoredTensor, *, is_piece: bool) -> None:
        if is_piece:
            self.pieces.append(tensor)
        else:
            self.copies.append((path, tensor))

    def whole(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor:
        if not self.pieces:
            return Replicated(name, [(path.name, copy) for path, copy in self.copies])
        if shape is None:
            raise CheckpointError(f"no file has the shape of {name}.")
        return joined(self.pieces, name, shape)


def optimizer_state(
    entries: Mapping[tuple[str, str], Gathered], shared_step: Gathered, weights: Mapping[str, StoredTensor]
) -> list[OptimizerState]:
    """`entries` are by weight name and ORT's key. LAMB shares one step. No hyper-parameters are stored."""
    state: dict[str, dict[str, Any]] = {}
    for (name, key), gathered in entries.items():
        if key in MOMENTS:
            state.setdefault(name, {})[MOMENTS[key]] = gathered.whole(f"{key} of {name}", weights[name].shape)
    for name, moments in state.items():
        counter = entries.get((name, "Update_Count"), shared_step)
        if counter.copies:
            moments["step"] = step_count(counter.whole(f"the step count of {name}")) - 1  # ORT counts from 1
    return [OptimizerState([{"params": [name for name in weights if name in state]}], state)] if state else []


def steps_taken(optimizers: list[OptimizerState]) -> int | None:
    steps = [int(entry["step"]) for optimizer in optimizers for entry in optimizer.state.values() if "step" in entry]
    return max(steps, default=None)
