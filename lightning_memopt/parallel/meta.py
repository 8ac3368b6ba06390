"""Gives values to a model that was built on the meta device."""

import torch
from torch import Tensor, nn

from lightning_memopt.errors import ConfigurationError, listed

_INITIALIZERS = ("reset_parameters", "_reset_parameters", "init_weights")


def materialize(model: nn.Module) -> list[Tensor]:
    """Returns the new tensors. Children are initialized before their parents, as their constructors would have."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = (*module.named_parameters("", False, False), *module.named_buffers("", False, False))
        for name, tensor in own:
            if tensor.is_meta:
                if tensor not in made:
                    unset = torch.full_like(tensor, _unset(tensor.dtype), device="cpu")
                    made[tensor] = (
                        nn.Parameter(unset, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else unset
                    )
                setattr(module, name, made[tensor])
    new = set(made.values())

    def initialize(module: nn.Module) -> None:
        tensors = set[Tensor](module.parameters()) or set(module.buffers())
        initializers = [getattr(module, name) for name in _INITIALIZERS if callable(getattr(module, name, None))]
        if tensors and tensors <= new and initializers:  # it would overwrite any that had values
            initializers[0]()

    with torch.no_grad():
        model.apply(initialize if made else lambda _: None)
    return list(made.values())


def require_initialized(model: nn.Module, materialized: list[Tensor]) -> None:
    """Call it once a checkpoint has had its chance to fill them."""
    unset = {
        each
        for each in materialized
        if (each.isnan() if each.is_floating_point() else each == _unset(each.dtype)).any()
    }
    if names := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor in unset]:
        raise ConfigurationError(
            f"{listed(names)} were built on the meta device, and nothing gave them values. Give their module a "
            "`reset_parameters` method that sets them, or build them off the meta device."
        )


def _unset(dtype: torch.dtype) -> float:
    return torch.nan if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool else torch.iinfo(dtype).max
