"""A run under ZeRO as an ordinary checkpoint, and back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._notices import Notices
from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor
from lightning_memopt.errors import CheckpointError
from lightning_memopt.parallel import deepspeed_internals as deepspeed
from lightning_memopt.parallel import shards, weights
from lightning_memopt.parallel.optimizer import ZeroOptimizer


class Collector:
    """Keeps whole tensors on rank 0 as they arrive. A failure waits for `finish`, since other ranks keep sending."""

    def __init__(self, spill: Spill, rank: int) -> None:
        self._spill, self._rank = spill, rank
        self._failure: CheckpointError | None = None

    def keep(self, tensor: Tensor) -> Tensor:
        if self._rank == 0 and not self._failure:
            try:
                return self._spill.keep(tensor)
            except CheckpointError as error:
                self._failure = error
        return tensor.to("meta")

    def finish(self) -> None:
        if self._failure:
            raise self._failure


def whole_state_dict(
    model: nn.Module, masters: Mapping[nn.Parameter, StoredTensor], collector: Collector
) -> dict[str, Any]:
    """16-bit weights are saved as their float32 masters, which `load_state_dict` rounds back."""
    state_dict = model.state_dict(keep_vars=True)
    kept: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
    for name, value in state_dict.items():
        if isinstance(value, nn.Parameter):
            if value not in kept:
                whole = weights.whole(value)
                kept[value] = collector.keep(
                    shards.refined(whole, masters[value].read()) if value in masters else whole
                )
            state_dict[name] = kept[value]
        elif isinstance(value, Tensor):
            state_dict[name] = value.detach()
    return state_dict


@contextmanager
def loading_module_by_module(model: nn.Module) -> Iterator[None]:
    """Lets `load_state_dict` fill partitioned weights, with one module's gathered at a time."""

    def gathering(module: nn.Module) -> Any:
        load = module._load_from_state_dict

        def run(*args: Any, **kwargs: Any) -> None:
            with weights.gathered(list(module.parameters(recurse=False)), changed=True):
                load(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes(module, _load_from_state_dict=gathering(module)))
        yield


def optimizer_state(optimizer: Optimizer, names: list[list[str]], own: shards.Shards) -> OptimizerState:
    groups = [{**group, "params": members} for group, members in zip(optimizer.param_groups, names, strict=True)]
    return OptimizerState(groups, own.state())


def load_optimizer_state(zero: ZeroOptimizer, saved: OptimizerState, notices: Notices) -> None:
    for weight, name in zero.names.items():
        for key, value in saved.state.get(name, {}).items():
            if isinstance(value, StoredTensor) and value.shape != deepspeed.whole_shape(weight):
                raise CheckpointError(
                    f"The checkpoint's {key} for {name} has shape {list(value.shape)}, and the weight has "
                    f"{list(deepspeed.whole_shape(weight))}. Resume with the optimizer and groups that saved it."
                )
    shards.load_state(zero.engine, zero.names, saved.state, notices)


def load_masters(zero: ZeroOptimizer, checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint.get("current_model_state", checkpoint["state_dict"])  # WeightAveraging moves them
    precise = {
        weight: InMemory(saved[name])
        for weight, name in zero.names.items()
        if name in saved and saved[name].dtype != weight.dtype and saved[name].shape == deepspeed.whole_shape(weight)
    }
    if precise:
        shards.update_masters(zero.engine, precise)
