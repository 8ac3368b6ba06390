"""Connects one run of the Trainer to tensor parallelism."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer, callbacks_of
from lightning_memopt._compat.scoped import attributes, methods
from lightning_memopt.device.random import random_state, set_random_state
from lightning_memopt.errors import ConfigurationError, Notices
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.tensor import replicas
from lightning_memopt.parallel.tensor.model import SplitModel
from lightning_memopt.parallel.zero.clipping import grad_norm
from lightning_memopt.session import Session

_OWN_SHARDING = "Take `num_replicas` and `rank` from `trainer.distributed_sampler_kwargs`"
_OBSTACLES = {
    "ModelPruning": "it replaces parameters during `fit`. Prune before `fit`",
    "StochasticWeightAveraging": "it takes over the optimizer. Use the WeightAveraging callback",
}


class TensorParallelLoop:
    """Gives the ranks of a tensor-parallel group the same batches, random numbers and verdicts of the loss scaler."""

    def __init__(self, trainer: Trainer, session: Session, notices: Notices) -> None:
        self._trainer, self._module, self._device = trainer, trainer.lightning_module, trainer.strategy.root_device
        self._session, self._ranks, self._notices = session, session.job.ranks, notices
        for kind, obstacle in _OBSTACLES.items():
            for callback in callbacks_of(trainer, kind):
                raise ConfigurationError(
                    f"tensor_parallel={self._ranks.tensor.size} cannot run {type(callback).__name__}: {obstacle}, or "
                    "set tensor_parallel=1."
                )
        # A precision plugin can replace layers, and would do so with no regard for their being split.
        trainer.precision_plugin.convert_module(self._module)

    @property
    def _model(self) -> SplitModel:
        assert self._session.tensor
        return self._session.tensor

    def setting_up(self) -> AbstractContextManager[None]:
        """Surrounds Lightning's own set-up, which would convert the model again."""
        return methods(self._trainer.precision_plugin, convert_module=lambda converted: converted)

    @contextmanager
    def adapting(self) -> Iterator[None]:
        self._share_random_state()
        with ExitStack() as stack:
            for module in self._module.modules():
                if isinstance(module, Metric) and module.process_group is None and module.dist_sync_fn is None:
                    stack.enter_context(attributes(module, dist_sync_fn=_GatherOver(self._ranks.data)))
            if getattr(precision := self._trainer.precision_plugin, "scaler", None):
                step = partial(self._overflowing_together, precision.optimizer_step)
                stack.enter_context(methods(precision, optimizer_step=step))
            yield

    # Data

    def prepare_loader(self, loader: Any) -> None:
        data = self._ranks.data
        if not isinstance(loader, DataLoader):
            return
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas == self._ranks.size:
                raise ConfigurationError(
                    f"A DistributedSampler deals the data out to {sampler.num_replicas} ranks, but under "
                    f"tensor_parallel={self._ranks.tensor.size} only {data.size} are data-parallel. {_OWN_SHARDING}."
                )
        lightning.seed_workers(self._trainer, loader, data.rank)  # Lightning would take the global rank

    def same_batch(self, batch: Any) -> Any:
        if self._model.is_gathered:  # a rank may be by itself
            return batch
        self._share_random_state()  # for augmentation in the hooks that move the batch
        if replicas.is_same(batch, self._ranks.tensor):
            return batch
        self._notices.say(
            "batches",
            "The ranks of a tensor-parallel group loaded different batches, and all use that of the first. This is "
            f"harmless for random augmentation, but loses data that you shard by rank yourself. {_OWN_SHARDING}.",
        )
        return replicas.from_first(batch, self._ranks.tensor)

    def _share_random_state(self) -> None:
        """Ranks may be seeded differently, or draw in a hook that only one of them runs."""
        self._model.streams.use_shared()
        set_random_state(replicas.from_first(random_state(self._device), self._ranks.tensor), self._device)

    # Steps

    @contextmanager
    def step(self) -> Iterator[None]:
        self._model.streams.forget()
        self._share_random_state()
        try:
            yield
        finally:
            self._model.streams.use_shared()

    def _overflowing_together(
        self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """A loss scaler looks at this rank's gradients only, and the whole group must skip a step or take it."""

        def run() -> Any:
            loss, weights = closure(), weights_of(optimizer)
            if not grad_norm(weights, self._session.job).isfinite():
                for weight in weights:
                    if weight.grad is not None:
                        weight.grad.mul_(torch.nan)
            return loss

        return step(optimizer, closure=run, **kwargs)


class _GatherOver:
    """A metric's `dist_sync_fn`. Over all ranks, it would count each sample once for each rank of its group."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        return gather_all_tensors(tensor, group or self._group.process_group)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the metric is an ordinary one
