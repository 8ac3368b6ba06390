"""Exports a model with its LoRA adapters merged in. The model stays as it is, and is not copied."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from lightning_memopt._compat.transformers import worth_saving
from lightning_memopt.checkpoint.tensors import CHUNK_BYTES, Cast, InMemory, StoredTensor
from lightning_memopt.recipes import pretrained
from lightning_memopt.recipes.lossy import Linear4bit

Rows = Callable[[slice], Tensor]


def save_merged(net: Any, folder: Path, dtype: torch.dtype) -> None:
    """`net` is a `PeftModel` with one adapter. Floats are written in `dtype`."""
    model = net.get_base_model()
    state = {_plain(name): value for name, value in model.state_dict().items() if ".lora_" not in name}
    adapters: dict[str, list[Any]] = {}
    packed: dict[str, Linear4bit] = {}
    for path, module in model.named_modules():
        if isinstance(module, lora.LoraLayer):
            adapters.setdefault(f"{_plain(path)}.{getattr(module, 'parameter_name', 'weight')}", []).append(module)
        elif isinstance(module, Linear4bit):
            packed[f"{_plain(path)}.weight"] = module
            del state[f"{_plain(path)}.packed"], state[f"{_plain(path)}.scales"]

    weights: dict[str, StoredTensor] = {}
    for name, value in worth_saving(model, {name: state[name] for name in state if name not in adapters}).items():
        weights[name] = Cast(InMemory(value), dtype) if value.is_floating_point() else InMemory(value)
    for name in adapters | packed:
        shape = packed[name].shape if name in packed else state[name].shape
        read = packed[name].expanded if name in packed else state[name].detach
        pieces = partial(_merged, read, adapters.get(name, ()), net.active_adapter)
        weights[name] = pretrained.Computed(shape, dtype, pieces)
    pretrained.write(model, weights, folder)

    config = copy.deepcopy(model.config)
    config.dtype = dtype
    users = Counter(value.data_ptr() for value in state.values())
    if any(users[state[name].data_ptr()] > 1 for name in adapters if name in state):  # an adapter changes only one
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)


def _plain(name: str) -> str:
    return name.replace(".base_layer", "")


@torch.no_grad()
def _merged(read: Callable[[], Tensor], layers: Sequence[Any], adapter: str) -> Iterator[Tensor]:
    weight, changes = read(), [_change(layer, adapter) for layer in layers]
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
    elif isinstance(layer, lora.Embedding):
        down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    else:
        return layer.get_delta_weight(adapter).__getitem__
    left, right = (down.T, up.T) if layer.fan_in_fan_out or isinstance(layer, lora.Embedding) else (up, down)
    wide = torch.promote_types(up.dtype, torch.float32)
    return lambda rows: left[rows].to(wide) @ right.to(wide) * layer.scaling[adapter]
