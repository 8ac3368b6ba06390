"""Leaves frozen weights out of a checkpoint, and checks on loading that the model has the same."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt.checkpoint.formats.lightning import note, own_section
from lightning_memopt.checkpoint.tensors import Cast, InMemory, raw_bytes
from lightning_memopt.errors import CheckpointError, listed


def _full(weight: nn.Parameter) -> Tensor:
    """A sharded weight is gathered once, and no other is copied."""
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight.detach()


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}


def leave_out(checkpoint: dict[str, Any], model: nn.Module, known: dict[str, str]) -> None:
    """Puts a fingerprint in place of each frozen weight. `known` keeps those from one save to the next."""
    fingerprints = {name: known.get(name) or _fingerprint(_full(each)) for name, each in frozen_weights(model).items()}
    known.clear()
    known.update(fingerprints)
    for name in fingerprints:
        checkpoint["state_dict"].pop(name, None)
    note(checkpoint, frozen=fingerprints)


def left_out(checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """Returns the fingerprints by name."""
    return own_section(checkpoint).get("frozen", {})


def require_same_base(checkpoint: Mapping[str, Any], model: nn.Module) -> None:
    live = dict(model.named_parameters(remove_duplicate=False))
    if others := [
        name
        for name, expected in left_out(checkpoint).items()
        if name not in live or _fingerprint(_full(live[name]), getattr(torch, expected.split(":")[0])) != expected
    ]:
        raise CheckpointError(
            "The checkpoint holds only trainable weights, and was trained on another base model than this one: "
            f"{listed(others, 20)} differ. Build the model from the same frozen weights."
        )


def _fingerprint(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    stored = Cast(InMemory(tensor), dtype or tensor.dtype)
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for chunk in stored.chunks():
        digest.update(raw_bytes(chunk))
    return f"{str(stored.dtype).removeprefix('torch.')}:{digest.hexdigest()}"
