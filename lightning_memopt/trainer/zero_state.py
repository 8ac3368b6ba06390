"""A run under ZeRO as an ordinary checkpoint, and back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.parallel.data.deepspeed import shards, weights
from lightning_memopt.parallel.data.deepspeed.optimizer import ZeroOptimizer
from lightning_memopt.parallel.layout import full_shape
from lightning_memopt.parallel.ranks import Ranks


def saved_value(weight: nn.Parameter, masters: Mapping[nn.Parameter, StoredTensor]) -> Tensor:
    """A 16-bit weight is saved as its float32 master, which `load_state_dict` rounds back."""
    whole = weights.whole(weight)
    return shards.refined(whole, masters[weight].read()) if weight in masters else whole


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


def load_masters(zero: ZeroOptimizer, saved: Mapping[str, Any]) -> None:
    precise = {
        weight: as_stored(saved[name])
        for weight, name in zero.names.items()
        if name in saved and saved[name].dtype != weight.dtype and saved[name].shape == full_shape(weight)
    }
    if precise:
        shards.update_masters(zero.engine, precise)
