"""Megatron-LM's files for each model-parallel rank: `mp_rank_<TP>[_<PP>][_<EP>]/model_optim_rng.pt`."""

import re
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.files import inside, reading, require_ranks
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import experts, huggingface_config, merging, names, ownership, run_config
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"
MODEL_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")

_DISTRIBUTED_FILE = "distrib_optim.pt"
_TP, _PP, _EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))


def inner_folder(iteration: str) -> str:
    """From what the tracker file says."""
    return f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration


class _Rank:
    def __init__(self, folder: Path, match: re.Match[str]) -> None:
        self.name, self.numbers = match[0], [int(number) for number in match.groups() if number]
        self.folder = inside(folder, self.name)
        self.saved = torch_reader.load(path := inside(folder, f"{self.name}/{MODEL_FILE}"))
        with reading(path):
            virtual = list(takewhile(self.saved.__contains__, (f"model{index}" for index in count())))
            self.chunks: list[Model] = [
                {own: Bundle(weight, origin=self.name) for own, weight in names.flattened(self.saved[key]).items()}
                for key in virtual or ["model"]
            ]
        self.signature = self.saved.get("iteration"), self.saved.get("checkpoint_version"), len(self.chunks)

    def trained_chunks(self, args: Args, *, with_dense: bool) -> list[Model]:
        if not (saved := self.saved.get("optimizer")):
            raise ownership.Unproven(f"{self.name} has none")
        buffers = torch_reader.load(path) if (path := inside(self.folder, _DISTRIBUTED_FILE)).exists() else None
        return ownership.with_state_of_rank(self.chunks, saved, buffers, args, with_dense=with_dense)


class _Stage(NamedTuple):
    """The ranks that hold its weights once between them."""

    dense: list[_Rank]  # by tensor-parallel rank
    experts: list[list[_Rank]]  # by expert-parallel rank, and then by the experts' own tensor-parallel rank


def read(folder: Path, hints: Hints) -> LogicalState:
    ranks = [_Rank(folder, match) for path in sorted(folder.iterdir()) if (match := RANK_FOLDER.fullmatch(path.name))]
    first = ranks[0]
    for rank in ranks:
        if rank.signature != first.signature:
            raise CheckpointError(f"{rank.name} is from another save than {first.name}.")
    args = Args.of_file(first.saved, hints.args, run_config.arguments(folder))
    tp, pp, ep = _sizes(ranks, args)
    stages = _stages(ranks, tp, pp, ep, args.size("expert_tensor_parallel_size", tp) if ep else 0)

    chunks, problem = {rank: rank.chunks for rank in ranks}, None
    if any(rank.saved.get("optimizer") for rank in ranks):
        dense = {rank for stage in stages for rank in stage.dense}
        used = [rank for stage in stages for group in (stage.dense, *stage.experts) for rank in group]
        try:
            chunks = {rank: rank.trained_chunks(args, with_dense=rank in dense) for rank in dict.fromkeys(used)}
        except ownership.Unproven as reason:
            problem = str(reason)
    virtual = len(first.chunks)
    in_order = [
        _parts(stage, {rank: own[index] for rank, own in chunks.items()})
        for index in range(virtual)
        for stage in stages
    ]
    model = merging.merged(in_order, first.saved.get("checkpoint_version", 0), args, hints)
    topology = {"tensor_parallel": tp, "pipeline_parallel": pp}
    topology |= {name: size for name, size in (("expert_parallel", ep), ("virtual_stages", virtual)) if size > 1}
    return merging.logical_state(
        "Megatron", model, first.saved, args, hints, topology=topology, unread_optimizer=problem
    )


def _sizes(ranks: list[_Rank], args: Args) -> tuple[int, int, int]:
    """The folders cannot tell them, since the last may be lost. Without experts the third is 0."""
    weights = {name for rank in ranks for chunk in rank.chunks for name in chunk}
    has_experts, numbers = any(map(names.OF_EXPERTS.fullmatch, weights)), len(ranks[0].numbers)
    needed = [_TP, *[_PP] * (numbers > 1), *[_EP] * (has_experts and numbers > 1)]
    if numbers > 1 and args.get(_PP) != 1 and names.OUTPUT in weights:
        needed.append("untie_embeddings_and_output_weights")
    if args.lacking(needed):
        more = [name for name in args.lacking(huggingface_config.needed_arguments(args, weights)) if name not in needed]
        args.require(*needed, afterwards=f" For Hugging Face it also needs {', '.join(more)}." if more else "")
    return args.size(_TP), args.size(_PP, 1), args.size(_EP, 1) if has_experts else 0


def _stages(ranks: list[_Rank], tp: int, pp: int, ep: int, expert_tp: int) -> list[_Stage]:
    by_stage: dict[int, list[_Rank]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.numbers):
        if len(rank.numbers) > 1 + (pp > 1) + (ep > 1) and any(rank.numbers[1 + (pp > 1) :]):
            raise CheckpointError(f"it was saved with pp={pp} and ep={ep or 1}, so the folder {rank.name} is foreign.")
        by_stage.setdefault([*rank.numbers, 0][1] if pp > 1 else 0, []).append(rank)
    require_ranks(list(by_stage), pp, "pipeline stage")
    stages = []
    for stage, members in sorted(by_stage.items()):
        where = f" in stage {stage}" if pp > 1 else ""
        dense: dict[int, _Rank] = {}
        by_expert: dict[int, list[_Rank]] = {}
        for rank in members:
            _require_same_run(dense.setdefault(rank.numbers[0], rank), rank)
            by_expert.setdefault(rank.numbers[-1] if ep > 1 else 0, []).append(rank)
        require_ranks(list(dense) if ep > 1 else [rank.numbers[0] for rank in members], tp, f"folder{where}")
        if ep:
            require_ranks(list(by_expert), ep, f"expert-parallel folder{where}")
        groups = [by_expert[number][:expert_tp] for number in range(ep)]
        for number, group in enumerate(groups):
            shards = [rank.numbers[0] % expert_tp for rank in group]
            require_ranks(shards, expert_tp, f"folder for the experts of rank {number}{where}")
            group.sort(key=lambda rank: rank.numbers[0] % expert_tp)
        stages.append(_Stage(list(dense.values()), groups))
    return stages


def _require_same_run(first: _Rank, other: _Rank) -> None:
    """All else than the experts is the same on each expert-parallel rank, which the routers stand for."""
    for ours, theirs in zip(first.chunks, other.chunks, strict=True) if other is not first else ():
        for name in (name for name in ours if name.endswith(names.ROUTER)):
            if name not in theirs or not ownership.is_master_of(theirs[name].weight, ours[name].weight):
                raise CheckpointError(f"{other.name} is from another save than {first.name}: {name} differs.")


def _parts(stage: _Stage, chunks: dict[_Rank, Model]) -> list[Model]:
    dense = [
        {name: bundle for name, bundle in chunks[rank].items() if not names.OF_EXPERTS.fullmatch(name)}
        for rank in stage.dense
    ]
    size = len(stage.experts)
    return dense + [experts.renumbered(chunks[rank], at, size) for at in range(size) for rank in stage.experts[at]]
