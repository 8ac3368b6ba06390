"""Megatron-LM's files for each tensor- and pipeline-parallel rank: `mp_rank_<TP>[_<PP>]/model_optim_rng.pt`."""

import re
from itertools import count, takewhile
from pathlib import Path

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.files import inside, reading, require_ranks
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import merging, names, ownership
from lightning_memopt.checkpoint.megatron.arguments import MOE_REFUSAL, Args
from lightning_memopt.checkpoint.megatron.merging import Model
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"
MODEL_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_(?P<tensor>\d+)(?:_(?P<stage>\d+)(?P<expert>_\d+)?)?")

_DISTRIBUTED_FILE = "distrib_optim.pt"


def inner_folder(iteration: str) -> str:
    """From what the tracker file says."""
    return f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration


class _Rank:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = inside(folder, name)
        self.saved = torch_reader.load(path := inside(folder, f"{name}/{MODEL_FILE}"))
        with reading(path):
            virtual = list(takewhile(self.saved.__contains__, (f"model{index}" for index in count())))
            self.chunks: list[Model] = [
                {own: Bundle(weight, origin=name) for own, weight in names.flattened(self.saved[key]).items()}
                for key in virtual or ["model"]
            ]
        self.signature = self.saved.get("iteration"), self.saved.get("checkpoint_version"), len(self.chunks)

    def trained_chunks(self) -> list[Model]:
        if not (saved := self.saved.get("optimizer")):
            raise ownership.Unproven(f"{self.folder.name} has none")
        if (path := inside(self.folder, _DISTRIBUTED_FILE)).exists():
            buffers = torch_reader.load(path)
            return ownership.with_distributed_state(self.chunks, saved, buffers if isinstance(buffers, dict) else {})
        return ownership.with_positional_state(self.chunks, saved)


def read(folder: Path, hints: Hints) -> LogicalState:
    found = [match for path in sorted(folder.iterdir()) if (match := RANK_FOLDER.fullmatch(path.name))]
    if any(match["expert"] for match in found):
        raise CheckpointError(MOE_REFUSAL)
    ranks = {match[0]: _Rank(folder, match[0]) for match in found}
    first = ranks[found[0][0]]
    args = Args.of_file(first.saved, hints.args)
    tp = args.size("tensor_model_parallel_size")
    pp = args.size("pipeline_model_parallel_size", None if any(match["stage"] for match in found) else 1)
    by_stage: dict[int, list[tuple[int, _Rank]]] = {}
    for match in found:
        by_stage.setdefault(int(match["stage"] or 0), []).append((int(match["tensor"]), ranks[match[0]]))
        if ranks[match[0]].signature != first.signature:
            raise CheckpointError(f"{match[0]} is from another save than {first.folder.name}.")
    require_ranks(list(by_stage), pp, "pipeline stage")
    for stage, members in by_stage.items():
        require_ranks([number for number, _ in members], tp, f"folder in stage {stage}" if pp > 1 else "folder")
    stages = [[dict(by_stage[stage])[number] for number in range(tp)] for stage in range(pp)]

    chunks, problem = {rank: rank.chunks for rank in ranks.values()}, None
    if any(rank.saved.get("optimizer") for rank in chunks):
        try:
            chunks = {rank: rank.trained_chunks() for rank in chunks}
        except ownership.Unproven as reason:
            problem = str(reason)
    virtual = len(first.chunks)
    in_order = [[chunks[rank][chunk] for rank in stage] for chunk in range(virtual) for stage in stages]
    model = merging.merged(in_order, first.saved.get("checkpoint_version", 0), args, hints)
    topology = {"tensor_parallel": tp, "pipeline_parallel": pp} | ({"virtual_stages": virtual} if virtual > 1 else {})
    return merging.logical_state(
        "Megatron", model, first.saved, args, hints, topology=topology, unread_optimizer=problem
    )
