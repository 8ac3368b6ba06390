"""One file from `torch.save`: Lightning's dict, a state dict, or a dict of the user's own making."""

from pathlib import Path

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.formats import lightning, nested, per_rank
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError

FORMAT = "state dict"

# Their tensors look whole, and may be one rank's part.
_OF_A_FOLDER = {"checkpoint_version": "Megatron", "ds_version": "DeepSpeed", "param_shapes": "DeepSpeed"}


def read(path: Path, hints: Hints) -> LogicalState:
    saved = torch_reader.load(path)
    if lightning.wrote(saved) and "state_dict" in saved and hints.model_key is None:
        return lightning.state_of(saved)
    for key, writer in _OF_A_FOLDER.items() if isinstance(saved, dict) and hints.model_key is None else ():
        if key in saved:
            raise CheckpointError(
                f"it has `{key}`, as one rank's file from {writer} does. Give it in its folder, under its own name."
            )
    return nested.state_of(FORMAT, per_rank.merged({path.name: saved}), hints, usual_keys=["state_dict"])
