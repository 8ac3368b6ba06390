"""A run under ZeRO as an ordinary checkpoint, and back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError
from lightning_memopt.parallel import shards, weights
from lightning_memopt.parallel.layout import whole_shape
from lightning_memopt.parallel.optimizer import ZeroOptimizer
from lightning_memopt.parallel.ranks import Ranks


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


def untrained_share(weight: nn.Parameter, stage: int, ranks: Ranks) -> Tensor:
    """As DeepSpeed stores a frozen weight: whole, or at stage 3 this rank's padded part."""
    if stage < 3:
        return weight.detach()
    flat = weights.whole(weight).reshape(-1)
    length = -(-len(flat) // ranks.size)
    share = flat[ranks.rank * length :][:length]
    return nn.functional.pad(share, (0, length - len(share))).cpu()


def load_masters(zero: ZeroOptimizer, checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint.get("current_model_state", checkpoint["state_dict"])  # WeightAveraging moves them
    precise = {
        weight: as_stored(saved[name])
        for weight, name in zero.names.items()
        if name in saved and saved[name].dtype != weight.dtype and saved[name].shape == whole_shape(weight)
    }
    if precise:
        shards.update_masters(zero.engine, precise)
