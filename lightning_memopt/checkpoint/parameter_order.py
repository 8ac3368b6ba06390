"""Names the parameters of an optimizer that was saved by position, where no run has the model at hand."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat import importing
from lightning_memopt.checkpoint import detection, positions
from lightning_memopt.checkpoint.files import inside, read_json
from lightning_memopt.checkpoint.formats import huggingface_trainer, per_rank, torch_file
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.errors import CheckpointError, MemOptWarning, summary

_BUFFERS = (".running_mean", ".running_var")  # they have the shape of the parameters beside them


def with_names(state: LogicalState, source: Path) -> LogicalState:
    """Returns `state`, which was opened from `source` and has one optimizer, with that keyed by name."""
    [optimizer] = state.optimizers
    if optimizer.has_names:
        return state
    slots = positions.slots_of(optimizer.groups, optimizer.state)
    try:
        if state.format in (huggingface_trainer.TRAINER, huggingface_trainer.ACCELERATE):
            state, names = _by_configuration(state, slots, detection.locate(source)[1])
        elif "loops" in state.trainer or state.format in (per_rank.FORMAT, torch_file.FORMAT):
            names = _by_state_dict(state, slots)
        else:  # such as a merge of safetensors, which sorts them
            raise CheckpointError("Lightning did not write it, so its weights may not be in the model's order")
        if names is None:
            raise CheckpointError("the moments' shapes do not tell which")
    except CheckpointError as error:
        raise CheckpointError(
            f"{source} has its optimizer's state by position, and DeepSpeed needs the parameters' names: {error}. "
            "Resume it under MemOptStrategy and save, which records them, or pass --no-optimizer."
        ) from error
    warnings.warn(
        "The optimizer's state has no names. It was matched by shape, taking each group to be in the model's order.",
        MemOptWarning,
        stacklevel=3,
    )
    pairs = list(zip(optimizer.groups, names, strict=True))
    name_of = {key: name for group, members in pairs for key, name in zip(group["params"], members, strict=True)}
    groups = [group | {"params": members} for group, members in pairs]
    named = OptimizerState(groups, {name_of[key]: entries for key, entries in optimizer.state.items()})
    return replace(state, optimizers=[named])


def _by_state_dict(state: LogicalState, slots: positions.Slots) -> list[list[str]] | None:
    aliases = state.ties
    shapes = {
        name: tensor.shape
        for name, tensor in state.weights.items()
        if name not in aliases and tensor.dtype.is_floating_point and not name.endswith(_BUFFERS)
    }
    return positions.names_among(shapes, slots)


def _by_configuration(
    state: LogicalState, slots: positions.Slots, folder: Path
) -> tuple[LogicalState, list[list[str]] | None]:
    """Safetensors keeps neither the order of the weights nor their ties, so they come from the model's class."""
    model = _without_weights(folder, len(state.weights))
    every = dict(model.named_parameters(remove_duplicate=False))
    stored = {weight: state.weights[name] for name, weight in every.items() if name in state.weights}
    if others := [name for name, weight in every.items() if weight not in stored]:
        raise CheckpointError(f"its weights lack {others[0]}, which the model of its config.json has")
    shapes = {name: stored[weight].shape for name, weight in model.named_parameters()}
    weights = state.weights | {name: stored[weight] for name, weight in every.items()}
    return replace(state, weights=weights), positions.names_in(model, shapes, slots)


def _without_weights(folder: Path, tensors: int) -> nn.Module:
    """Builds only classes that transformers itself has, and runs no code from the folder."""
    if not (path := inside(folder, "config.json")).exists():
        raise CheckpointError("it has no config.json to tell their order")
    settings = read_json(path)
    with importing("Naming the optimizer state of a Hugging Face checkpoint"):
        import transformers

    try:
        kind = getattr(transformers, settings["architectures"][0])
        if not issubclass(kind, transformers.PreTrainedModel):
            raise TypeError(f"{kind.__name__} is not a model")
        config = kind.config_class.from_dict(_without_implementations(settings))
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > tensors:
            raise ValueError("it has more layers than there are tensors")
        with torch.device("meta"):
            return kind(config)
    except Exception as error:
        raise CheckpointError(f"transformers cannot build the model of its config.json ({summary(error)})") from error


def _without_implementations(settings: Any) -> Any:
    """An `attn_implementation` can name a kernel that transformers would download and run."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without_implementations(value) for key, value in settings.items() if "implementation" not in key}
