"""Writes what `save_pretrained` would, a few rows at a time. That holds all that it converts in memory at once."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from lightning_memopt._compat.transformers import in_published_format, saves_its_state_dict, worth_saving
from lightning_memopt.checkpoint.formats import safetensors
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor

_LARGEST_FILE = 50 * 10**9  # bytes, as in `transformers`


class Computed(StoredTensor):
    """A tensor that is made each time it is read, in pieces that follow each other in row-major order."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, pieces: Callable[[], Iterable[Tensor]]) -> None:
        self.shape, self.dtype, self._pieces = torch.Size(shape), dtype, pieces

    def chunks(self, elements: int | None = None) -> Iterator[Tensor]:
        for piece in self._pieces():
            yield from InMemory(piece.to(self.dtype)).chunks(elements)

    def read_flat(self, start: int, stop: int) -> Tensor:
        flat, end = torch.empty(self.numel, dtype=self.dtype), 0
        for chunk in self.chunks():
            flat[end : (end := end + len(chunk))] = chunk
        return flat[start:stop]


def save_pretrained(model: Any, folder: Path) -> None:
    """Takes anything that has a method of this name."""
    if not saves_its_state_dict(model):
        model.save_pretrained(folder)
        return
    write(model, {name: InMemory(value) for name, value in worth_saving(model, model.state_dict()).items()}, folder)


def write(model: Any, weights: Mapping[str, StoredTensor], folder: Path) -> None:
    """Writes the model's configuration, and `weights` in place of its own."""
    model.save_pretrained(folder, state_dict={})
    published = _published(model, weights)
    split = split_state_dict_into_shards_factory(
        published,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_LARGEST_FILE,
    )
    for filename, names in split.filename_to_tensors.items():
        with (folder / filename).open("wb") as file:
            safetensors.write({name: published[name] for name in names}, file, lambda _: None)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))


def _published(model: Any, weights: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A conversion without values shows which weights are only renamed, and which few must be converted together."""
    shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in weights.items()}
    expected = in_published_format(model, shapes)
    renamed = {id(tensor): name for name, tensor in expected.items()}
    converted: dict[str, Tensor] = {}  # of one group at a time

    def pieces(group: list[str], name: str) -> Iterator[Tensor]:
        if name not in converted:
            converted.clear()
            converted.update(in_published_format(model, {source: weights[source].read() for source in group}))
        yield converted.pop(name)

    published: dict[str, StoredTensor] = {}
    group: list[str] = []
    for source, shape in shapes.items():
        if id(shape) in renamed:
            published[renamed[id(shape)]] = weights[source]
            continue
        group.append(source)
        try:
            made = in_published_format(model, {name: shapes[name] for name in group})
        except (KeyError, ValueError, RuntimeError):  # a part of a fused weight is still to come
            continue
        if all(name in expected and each.shape == expected[name].shape for name, each in made.items()):
            for name, each in made.items():
                published[name] = Computed(each.shape, each.dtype, partial(pieces, group, name))
            group = []
    if missing := expected.keys() - published.keys():
        raise ValueError(f"{min(missing)} cannot be converted to the format in which such models are published")
    return published
