"""Reads a batch before the Trainer opens the training data, without consuming data or random numbers."""

import copy
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.blocks.rewind.snapshot import keeping_generators
from lightning_memopt.errors import PlanningError


def peek(trainer: Trainer) -> Any:
    """Returns a batch of the first training samples."""
    with keeping_generators(trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
        loaders = lightning.new_training_loader(trainer)
        if isinstance(loaders, dict):
            return {name: _first_of(loader) for name, loader in loaders.items()}
        if isinstance(loaders, list | tuple) and all(isinstance(loader, DataLoader) for loader in loaders):
            return [_first_of(loader) for loader in loaders]
        return _first_of(loaders)


def first_arguments(trainer: Trainer, step: str) -> list[tuple[Any, ...]]:
    """Returns those of the training step, or those of the validation step for each of its loaders."""
    if step == "training_step":
        return [(peek(trainer),)]
    if not trainer.enable_validation:
        return []
    with keeping_generators(trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
        loaders = trainer.val_dataloaders or lightning.new_validation_loader(trainer)
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        indices = partial(lightning.validation_indices, trainer.lightning_module, len(loaders))
        return [(_first_of(loader), *indices(index)) for index, loader in enumerate(loaders)]


def _first_of(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        raise PlanningError(f"the training data is a {type(loader).__name__}, not a DataLoader")
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        raise PlanningError("a batch cannot be read from an IterableDataset without using it up")
    with keeping_generators(nn.Module(), dataset, vars(loader)):
        try:
            if loader.batch_sampler is None:
                return loader.collate_fn(dataset[_first_index(loader.sampler, dataset)])
            if type(loader.batch_sampler) is BatchSampler and loader.batch_size:
                indices: Any = range(min(loader.batch_size, len(dataset)))
            else:
                indices = _first_index(loader.batch_sampler, dataset)
            return loader.collate_fn([dataset[index] for index in indices])
        except Exception as error:  # such as a data set that only its workers open
            raise PlanningError(f"its first samples could not be read ({type(error).__name__}: {error})") from error


def _first_index(sampler: Any, dataset: Any) -> Any:
    return next(iter(copy.deepcopy(sampler, {id(dataset): dataset})))
