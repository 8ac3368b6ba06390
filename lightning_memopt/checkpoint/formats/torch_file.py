"""One file from `torch.save`: Lightning's dict, a state dict, or a dict of the user's own making."""

from pathlib import Path

from lightning_memopt.checkpoint import description, torch_reader
from lightning_memopt.checkpoint.formats import lightning, nested, per_rank
from lightning_memopt.checkpoint.formats.entries import HOW_TO_CHOOSE
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import UnknownCheckpointError

FORMAT = "state dict"

# The keys of files whose tensors look whole, and may be one rank's part.
_MARKS = {"Megatron": {"checkpoint_version", "iteration"}, "DeepSpeed": {"ds_version"}}


def read(path: Path, hints: Hints) -> LogicalState:
    saved = torch_reader.load(path)
    if hints.model_key is None and isinstance(saved, dict):
        if lightning.wrote(saved) and "state_dict" in saved:
            return lightning.state_of(saved)
        for writer, keys in _MARKS.items():
            if keys <= saved.keys() and "state_dict" not in saved:
                raise UnknownCheckpointError(
                    f"it looks like one rank's file from {writer}: give it in its folder, under its own name. "
                    f"It has {description.of_value(saved)}. If it is whole: {HOW_TO_CHOOSE}"
                )
    return nested.state_of(FORMAT, per_rank.merged({path.name: saved}), hints, usual_keys=["state_dict"])
