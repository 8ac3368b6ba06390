"""Connects one run of the Trainer to tensor parallelism."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._notices import Notices
from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.elementwise import require_elementwise
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.tensor import replicas
from lightning_memopt.parallel.tensor.model import SplitModel
from lightning_memopt.parallel.tensor.rules import Rule
from lightning_memopt.parallel.tensor.weights import Splits
from lightning_memopt.trainer import stock_callbacks
from lightning_memopt.trainer.data_position import random_state, set_random_state

_OWN_SHARDING = "Take `num_replicas` and `rank` from `trainer.distributed_sampler_kwargs`"


class TensorRun:
    """Build it, and call each method, on every rank. Building it splits the model."""

    def __init__(
        self, trainer: Trainer, plan: Mapping[str, Rule] | None, splits: Splits, ranks: Ranks, notices: Notices
    ) -> None:
        stock_callbacks.refuse(
            trainer,
            ("ModelPruning", "StochasticWeightAveraging"),
            f"tensor_parallel={ranks.tensor.size}",
            "tensor_parallel=1",
        )
        self._trainer, self._module, self._device = trainer, trainer.lightning_module, trainer.strategy.root_device
        self._splits, self._ranks, self._notices = splits, ranks, notices
        self._check: replicas.GradientCheck | None = None
        self._adaptations = ExitStack()
        # A precision plugin can replace layers, and would do so with no regard for their being split.
        trainer.precision_plugin.convert_module(self._module)
        self.model = SplitModel(self._module, plan, splits, ranks, self._device)

    @contextmanager
    def setting_up(self, stepped_on: torch.device, *, fitting: bool) -> Iterator[None]:
        """Around Lightning's own set-up, which would copy rank 0's parts to all, and which builds the optimizers."""
        parts = [name for name, weight in self._module.named_parameters() if self._splits.of(weight)]
        with (
            lightning.not_broadcasting(self._module, [] if fitting else parts),
            attributes(self._trainer.precision_plugin, convert_module=lambda converted: converted),
        ):
            yield
        self._share_random_state()
        self._adapt_trainer()
        if fitting:
            for optimizer in self._trainer.optimizers:
                technique = f"tensor_parallel={self._ranks.tensor.size}"
                require_elementwise(optimizer, stepped_on, technique, "tensor_parallel=1")
            weights = self._module.named_parameters()
            whole = {name: weight for name, weight in weights if weight.requires_grad and not self._splits.of(weight)}
            self._check = replicas.GradientCheck(whole, self._ranks)
            self._adaptations.callback(self._check.close)

    def close(self, *, in_step: bool) -> None:
        self._adaptations.close()
        self.model.close(in_step=in_step)

    def _adapt_trainer(self) -> None:
        enter, trainer = self._adaptations.enter_context, self._trainer
        enter(attributes(trainer.precision_plugin, clip_grad_by_norm=self._clip_by_norm))
        enter(stock_callbacks.averaging_whole_weights(trainer, lambda changed: self.model.gathered()))
        enter(stock_callbacks.summarizing(trainer, lambda run: run(), partial(self._splits.true_shapes, self._module)))
        for module in self._module.modules():
            if isinstance(module, Metric) and module.process_group is None and module.dist_sync_fn is None:
                enter(attributes(module, dist_sync_fn=_GatherOver(self._ranks.data)))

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
        if self.model.is_gathered:  # a rank may be by itself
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
        self.model.streams.use_shared()
        set_random_state(replicas.from_first(random_state(self._device), self._ranks.tensor), self._device)

    # Steps

    @contextmanager
    def step(self) -> Iterator[None]:
        self.model.streams.forget()
        self._share_random_state()
        try:
            yield
        finally:
            self.model.streams.use_shared()

    def after_backward(self) -> None:
        self.model.streams.use_shared()  # a recompute may stop between a column and its row
        check, self._check = self._check, None
        if check:
            check.finish()

    def overflowing_together(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A loss scaler looks at this rank's gradients only, and the whole group must skip a step or take it."""

        def run() -> Any:
            loss, weights = closure(), _weights_of(optimizer)
            if not self.model.grad_norm(weights).isfinite():
                for weight in weights:
                    if weight.grad is not None:
                        weight.grad.mul_(torch.nan)
            return loss

        return run if getattr(self._trainer.precision_plugin, "scaler", None) else closure

    def _clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        weights = _weights_of(optimizer)
        nn.utils.clip_grads_with_norm_(weights, limit, self.model.grad_norm(weights))


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class _GatherOver:
    """A metric's `dist_sync_fn`. Over all ranks, it would count each sample once for each rank of its group."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        return gather_all_tensors(tensor, group or self._group.process_group)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the metric is an ordinary one
