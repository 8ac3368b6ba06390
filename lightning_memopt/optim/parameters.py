"""Names a model's weights, and loads optimizer state by those names."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor


def weight_names(model: nn.Module) -> dict[Any, str]:
    """A tied weight goes by its first name."""
    return {weight: name for name, weight in model.named_parameters()}


def weights_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """Returns the names of the weights in each of the optimizer's groups."""
    names = weight_names(model)
    return [
        [names.get(weight, f"<group {index}, parameter {place}>") for place, weight in enumerate(group["params"])]
        for index, group in enumerate(optimizer.param_groups)
    ]


def compact(tensor: Tensor) -> Tensor:
    """Copies a view, which would keep all of its base alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def load_states(states: Mapping[Optimizer, OptimizerState]) -> None:
    for optimizer, saved in states.items():
        load_state(optimizer, saved)


def load_state(
    optimizer: Optimizer, saved: OptimizerState, read: Callable[[StoredTensor], Tensor] | None = None
) -> None:
    """By default each tensor is read in full."""
    optimizer.load_state_dict(lightning_format.by_position(saved, read or (lambda stored: compact(stored.read()))))
