"""A `torch.save` of each rank's state dicts, which hold DTensors or ShardedTensors, as verl writes them."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_memopt.checkpoint import archive, sharded_tensors, torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.checksums import Checksums
from lightning_memopt.checkpoint.files import inside, require_ranks, starts_with
from lightning_memopt.checkpoint.formats import flat_parameters, nested
from lightning_memopt.checkpoint.hints import WEIGHTS_ALONE, Hints
from lightning_memopt.checkpoint.plain import loaded
from lightning_memopt.checkpoint.replicas import Replicated
from lightning_memopt.checkpoint.sharded_tensors import Sharded
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor, have_same_values
from lightning_memopt.errors import CheckpointError, StorageError, listed

FORMAT = "FSDP, a file for each rank"
OF_VERL = "*_world_size_*_rank_*.pt"

# The rank is the number after that word, or else the last one that is not a count.
_NAME = re.compile(
    r"(?P<before>.*rank[-_=]?|(?!.*rank[-_=]?\d)(?!.*\.ckpt$).*?(?=\d+(-of-\d+)?\D*$))"
    r"(?P<rank>\d+)(?P<after>.*\.(pt|pth|bin|ckpt))"
)
_SERIES_OF_VERL = re.compile(r"(model|optim|extra_state)_world_size_\d+_rank_N\.pt")
_WORLD_SIZE = re.compile(r"world_size_(\d+)|-of-(\d+)")

_Series = dict[int, Path]


class _Copies(StoredTensor):
    """A plain tensor that several files have. It reads as the first one's."""

    def __init__(self, copies: Mapping[str, StoredTensor]) -> None:
        self.copies, self.sources = copies, [next(iter(copies.values()))]
        self.shape, self.dtype = self.sources[0].shape, self.sources[0].dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self.sources[0].read_flat(start, stop)


def is_part(file: Path) -> bool:
    """A name is not enough: `adapter_rank8.pt` is whole."""
    if file.match(OF_VERL):
        return True
    if not _NAME.fullmatch(file.name) or not starts_with(file, archive.MAGIC):
        return False
    with suppress(CheckpointError), Checksums().collecting():
        pickled = torch_reader.open_archive(file).contents[archive.PICKLE]
        return b"torch.distributed" in pickled and any(name.encode() in pickled for name in sharded_tensors.CLASSES)
    return False


def wrote(folder: Path) -> bool:
    return any(is_part(files[min(files)]) for files in series_in(folder).values())


def series_in(folder: Path) -> dict[str, _Series]:
    """Returns the files by rank, for each name with the rank left out."""
    found: dict[str, _Series] = {}
    for name in sorted(path.name for path in folder.iterdir()):
        if match := _NAME.fullmatch(name):
            found.setdefault(f"{match['before']}N{match['after']}", {})[int(match["rank"])] = inside(folder, name)
    return found


def location_of(part: Path) -> Path:
    """Returns its folder, unless that has other saves too."""
    return part if _series_at(part).keys() != _series_at(part.parent).keys() else part.parent


def _series_at(location: Path) -> dict[str, _Series]:
    """A file stands for those with the same numbers in their names, such as a step."""
    found = series_in(location if location.is_dir() else location.parent)
    own = [name for name, files in found.items() if location.name in (file.name for file in files.values())]
    if any(map(_SERIES_OF_VERL.fullmatch, own or found)):  # beside which anything else is a leftover
        found = {name: files for name, files in found.items() if _SERIES_OF_VERL.fullmatch(name)}
    numbers = [re.findall(r"\d+", name) for name in own]
    return {
        name: files
        for name, files in found.items()
        if numbers in ([], [re.findall(r"\d+", name)]) and ("rank" in name or is_part(files[min(files)]))
    }


def read(location: Path, hints: Hints) -> LogicalState:
    series = _series_at(location)
    if all(map(_SERIES_OF_VERL.fullmatch, series)) and not any(name.startswith("model") for name in series):
        raise CheckpointError("its files of weights, model_world_size_*_rank_*.pt, are missing.")
    saved, world_size = {}, max(map(len, series.values()))
    for name, files in series.items():
        try:
            saved[name] = load(name, files, world_size)
        except CheckpointError as error:
            if isinstance(error, StorageError) or not name.startswith(("optim", "extra_state")):
                raise
            if hints.needs_optimizer:
                error.args = (f"{error} {WEIGHTS_ALONE}",)
                raise
    state = nested.state_of(FORMAT, saved.popitem()[1] if len(series) == 1 == len(saved) else saved, hints)
    return replace(resolved(state, hints), topology={"world_size": world_size})


def load(name: str, files: _Series, world_size: int = 1) -> Any:
    """Returns what one series of files holds together."""
    stated = _WORLD_SIZE.search(name)
    count = int(stated[1] or stated[2]) if stated else max(world_size, max(files) + 1)
    first = int(bool(stated and stated[2]) and count in files)  # as in `shard-00002-of-00002`
    require_ranks([number - first for number in files], count, f"file {name}")
    return merged({files[rank].name: torch_reader.load(files[rank]) for rank in sorted(files)})


def merged(by_file: Mapping[str, Any]) -> Any:
    """Returns the ranks' dicts as one, with whole tensors for the sharded ones."""
    return _merged(by_file, "", {})


def _merged(values: Mapping[str, Any], name: str, known: dict[Any, StoredTensor]) -> Any:
    first = next(iter(values.values()))
    if isinstance(first, dict):
        whole = copy.copy(first)  # of the same class
        for key in dict.fromkeys(key for value in values.values() for key in value):
            whole[key] = _merged({file: own[key] for file, own in values.items() if key in own}, str(key), known)
        return whole
    if isinstance(first, list) and all(isinstance(own, list) and len(own) == len(first) for own in values.values()):
        return [_merged({file: own[at] for file, own in values.items()}, name, known) for at in range(len(first))]
    if sharded_tensors.is_shard(first):
        tensor = sharded_tensors.joined(values, name)
        return known.setdefault((tensor.shape, *tensor.sources), tensor)  # ties stay
    if name == "step" and len({repr(loaded(value)) for value in values.values()}) > 1:
        raise CheckpointError(f"{listed(values)} are not from one save: their steps differ.")
    if isinstance(first, StoredTensor) and len(values) > 1:
        return known.setdefault(tuple(values.values()), _Copies(values))
    return first


def resolved(state: LogicalState, hints: Hints) -> LogicalState:
    """Decides what the plain tensors are that several ranks have saved: replicas, buffers, or flat shards."""
    sharded = {name: weight for name, weight in state.weights.items() if isinstance(weight, Sharded)}
    weights, unlike = dict(state.weights), []
    taken: dict[StoredTensor, StoredTensor] = {}
    for name, weight in state.weights.items():
        if isinstance(weight, _Copies):
            # Each rank keeps its own statistics of BatchNorm, and DDP too saves the first one's.
            is_alike = all(own.shape == weight.shape for own in weight.copies.values())
            is_buffer = bool(sharded) and len(weight.shape) < 2 and is_alike
            if is_buffer and not all(have_same_values(weight, own) for own in weight.copies.values()):
                unlike.append(name)
            shards = [Bundle(own, origin=file) for file, own in weight.copies.items()]
            whole = hints.joined(name, shards, "first" if is_buffer else "replicated").weight
            weights[name] = taken.setdefault(weight, whole)
    caveats = [f"The ranks differ in {listed(unlike)}, so the first one's is taken."] if unlike else []
    ranks = max((weight.world_size for weight in sharded.values()), default=0)
    if ranks > len(files := {file for weight in sharded.values() for file in weight.files}):
        caveats.append(
            f"Only {len(files)} of the job's {ranks} ranks have a file here. If the others had other layers, as "
            "pipeline stages do, those are missing."
        )
    state = replace(state, weights=weights, caveats=state.caveats + caveats)
    try:
        return replace(state, optimizers=[_whole_optimizer(optimizer, weights) for optimizer in state.optimizers])
    except flat_parameters.Unmatched as reason:
        return replace(state, optimizers=[], unread_optimizer=str(reason))


def _whole_optimizer(optimizer: OptimizerState, weights: Mapping[str, StoredTensor]) -> OptimizerState:
    sharded = {name: weight for name, weight in weights.items() if isinstance(weight, Sharded)}
    moments = list(optimizer.tensors())
    is_flat = not optimizer.has_names and all(len(own.shape) == 1 and not isinstance(own, Sharded) for own in moments)
    if is_flat and moments and sharded:
        ranks = {_rank_of(file) for file in next(iter(sharded.values())).holders}

        def pieces(moment: StoredTensor) -> list[StoredTensor]:
            copies = moment.copies.items() if isinstance(moment, _Copies) else ()
            return [own for file, own in copies if _rank_of(file) in ranks] or [moment]

        return flat_parameters.unflattened(optimizer, pieces, sharded, len(ranks))
    if is_flat and {own.shape for own in moments} - {own.shape for own in weights.values()}:  # FSDP on one device
        floats = {name: weight for name, weight in weights.items() if weight.dtype.is_floating_point}
        return flat_parameters.unflattened(optimizer, lambda moment: [moment], floats, 1)
    for name, entries in optimizer.state.items():
        for key, value in entries.items():
            if isinstance(value, _Copies):
                entries[key] = Replicated(f"{key} of {name}", list(value.copies.items()), f" {WEIGHTS_ALONE}")
    return optimizer


def _rank_of(file: str) -> int:
    return int(match["rank"]) if (match := _NAME.fullmatch(file)) else 0
