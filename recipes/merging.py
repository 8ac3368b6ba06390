"""Exports a model with its `peft` adapters merged in. The model stays as it is, and at most one layer is copied."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from lightning_memopt._compat.transformers import as_without_adapters, saves_its_state_dict, worth_saving
from lightning_memopt.checkpoint.tensors import CHUNK_BYTES, Cast, InMemory, StoredTensor
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes import pretrained
from lightning_memopt.recipes.lossy import Linear4bit

Rows = Callable[[slice], Tensor]


def save_with_adapters(net: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Writes the merged model, with its floats in `dtype` if that is given, and the adapters alone in `adapter/`.

    `net` is a `PeftModel`, or a model of `transformers` after `add_adapter`.
    """
    is_wrapper = isinstance(net, peft.PeftModel)
    model = net.get_base_model() if is_wrapper else net
    try:
        if is_wrapper and not hasattr(net.base_model, "merge_and_unload"):
            raise NotImplementedError("it is a learned prompt")
        if not hasattr(model, "save_pretrained"):
            raise NotImplementedError("its base has no `save_pretrained`")
        with as_without_adapters(model):
            if saves_its_state_dict(model):
                _save_merged(model, folder, dtype)
            elif is_wrapper:  # such as a quantized one
                copy.deepcopy(net).merge_and_unload().save_pretrained(folder)
            else:
                raise NotImplementedError("its base is quantized, or is saved in a way of its own")
    except NotImplementedError as error:
        message = f"The export has only the adapter, and opens with `peft`. It cannot be merged: {error}."
        warnings.warn(message, MemOptWarning, stacklevel=1)
        net.save_pretrained(str(folder))
        (folder / "README.md").unlink(missing_ok=True)  # an empty form, which would take the place of the user's
        return
    # Left to decide, `peft` asks the Hub for the base's vocabulary.
    net.save_pretrained(str(folder / "adapter"), **{"save_embedding_layers": False} if is_wrapper else {})


def _save_merged(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    layers = dict(_changed_layers(model))
    inside = tuple(f"{path}." for path in layers)
    state = {name: value for name, value in model.state_dict().items() if not name.startswith(inside)}
    uses = _uses(model)
    is_untied = any(uses[weight] > count for layer in layers.values() for weight, count in _uses(layer).items())
    weights: dict[str, StoredTensor] = {
        name: InMemory(value) for name, value in (state if is_untied else worth_saving(model, state)).items()
    }
    for path, layer in layers.items():
        weights |= {f"{path}.{name}": each for name, each in _weights_of(layer, dtype).items()}
    if dtype:
        weights = {name: _cast(each, dtype) for name, each in weights.items()}
    pretrained.write(model, weights, folder)

    config = copy.deepcopy(model.config)
    config.dtype = dtype or config.dtype
    if is_untied:  # an adapter changes only one of the two
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)


def _changed_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper | Linear4bit):
        yield path[:-1], module
        return
    for name, child in module.named_children():
        yield from _changed_layers(child, f"{path}{name}.")


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _cast(weight: StoredTensor, dtype: torch.dtype) -> StoredTensor:
    return Cast(weight, dtype) if weight.dtype.is_floating_point and weight.dtype != dtype else weight


def _weights_of(layer: Any, dtype: torch.dtype | None) -> dict[str, StoredTensor]:
    """Plain LoRA is merged a few rows at a time, and all else by `peft` in a copy of the layer."""
    is_lora = type(layer) in (lora.Linear, lora.Embedding)
    is_plain = is_lora and not (layer.lora_variant or any(layer.lora_bias.values()) or layer.merged)
    if not (is_plain or isinstance(layer, Linear4bit)):
        return {
            name: pretrained.Computed(value.shape, value.dtype, partial(_entry, layer, dtype, name))
            for name, value in _unloaded(layer, dtype).state_dict().items()
        }
    base = layer.get_base_layer() if is_lora else layer
    changes = [_change(layer, name) for name in layer.active_adapters if name in layer.r] if is_lora else []
    if isinstance(base, Linear4bit):
        weight = pretrained.Computed(base.shape, torch.float32, partial(_merged, base.expanded, changes))
        return {"weight": weight} | ({} if base.bias is None else {"bias": InMemory(base.bias.detach())})
    weight = pretrained.Computed(
        base.weight.shape, dtype or base.weight.dtype, partial(_merged, base.weight.detach, changes)
    )
    return {name: InMemory(value) for name, value in base.state_dict().items()} | {"weight": weight}


def _entry(layer: Any, dtype: torch.dtype | None, name: str) -> list[Tensor]:
    return [_unloaded(layer, dtype).state_dict()[name]]


def _unloaded(layer: Any, dtype: torch.dtype | None) -> nn.Module:
    """Does for one layer what `merge_and_unload` does for all."""
    layer = copy.deepcopy(layer).to(dtype)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


@torch.no_grad()
def _merged(read: Callable[[], Tensor], changes: Sequence[Rows]) -> Iterator[Tensor]:
    weight = read()
    wide = torch.promote_types(weight.dtype, torch.float32)
    count = max(1, CHUNK_BYTES // weight[0].nbytes)
    for rows in (slice(start, start + count) for start in range(0, len(weight), count)):
        yield sum((change(rows) for change in changes), weight[rows].to(wide))


def _change(layer: Any, adapter: str) -> Rows:
    """Returns what the adapter adds to some rows. `get_delta_weight` would make all of them."""
    down: Any
    up: Any
    if isinstance(layer, lora.Linear):
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    else:
        down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    left, right = (down.T, up.T) if layer.fan_in_fan_out or isinstance(layer, lora.Embedding) else (up, down)
    wide = torch.promote_types(up.dtype, torch.float32)
    return lambda rows: left[rows].to(wide) @ right.to(wide) * layer.scaling[adapter]
