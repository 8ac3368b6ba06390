"""Writes a Megatron checkpoint for another topology."""

import os
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from lightning_memopt.checkpoint import folders, torch_writer
from lightning_memopt.checkpoint.aggregation import opened, warn_of_omissions
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.bundles import bundled
from lightning_memopt.checkpoint.formats import megatron_ranks, megatron_writer
from lightning_memopt.checkpoint.hints import Hints, Splits
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.errors import CheckpointError, ConfigurationError


def reshard(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    tp: int = 1,
    pp: int = 1,
    optimizer: bool = True,
    splits: Splits | None = None,
    megatron_args: Mapping[str, Any] | None = None,
    force: bool = False,
    progress: bool = False,
) -> None:
    """Writes a folder of Megatron's per-rank files, a few MiB at a time.

    Args:
        source: A Megatron checkpoint of any format, or the `.ckpt` that `aggregate` made of one.
        destination: The folder for Megatron's `--load`. It appears whole or not at all.
        tp: The tensor-parallel size to write for.
        pp: The number of pipeline stages, which are of equal size.
        optimizer: As for `open_checkpoint`, like `splits` and `megatron_args`.
        force: Replace `destination` if it is a Megatron checkpoint.
        progress: Show a progress bar.
    """
    for option, size in (("tp", tp), ("pp", pp)):
        if type(size) is not int or size < 1:
            raise ConfigurationError(f"{option}={size!r} is not a positive number of ranks.")
    destination = as_path(destination)
    with folders.naming_failures(destination):
        folders.require_replaceable(destination, megatron_ranks.TRACKER, as_path(source), force=force)
    with opened(source, optimizer=optimizer, splits=splits, megatron_args=megatron_args) as state:
        if (args := Args.of_state(state)) is None:
            raise CheckpointError(f"{source} is not from Megatron, and only Megatron's models can be resharded.")
        model = bundled(state.weights, state.optimizers)
        files = dict(megatron_writer.rank_files(model, state.trainer, args, tp, pp, Hints.of(splits, None)))
        warn_of_omissions(state, weights_alone=False)

    iteration = str(state.step or "release")  # Megatron takes no iteration 0
    with folders.atomic_folder(destination, megatron_ranks.TRACKER) as staged, state._checksums.deferred():
        for name, contents in tqdm(files.items(), desc=destination.name, unit="file", disable=not progress):
            with atomic_write(staged / megatron_ranks.inner_folder(iteration) / name) as file:
                torch_writer.save(contents, file)
        with atomic_write(staged / megatron_ranks.TRACKER) as file:
            file.write(iteration.encode())
