"""Adapts a session to one call of `fit`, `validate`, `test` or `predict`."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.scoped import attributes, methods
from lightning_memopt._compat.torch import detach_reducer, has_users_step_hooks
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.errors import ConfigurationError, Notices
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.options import Options
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.zero import clipping
from lightning_memopt.parallel.zero.interface import StepKind
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.report import Report
from lightning_memopt.session import Session
from lightning_memopt.trainer import callbacks, preemption
from lightning_memopt.trainer.checkpoint_broadcast import same_checkpoint
from lightning_memopt.trainer.loop import batches_left, training_of
from lightning_memopt.trainer.progress import Progress
from lightning_memopt.trainer.tensor_parallel import TensorParallelLoop

if TYPE_CHECKING:
    from lightning_memopt.budget.controller import Budgeting
    from lightning_memopt.budget.enforcement import Enforcement

_KINDS: dict[str, StepKind] = {
    "training_step": "training",
    "validation_step": "evaluation",
    "test_step": "evaluation",
    "predict_step": "prediction",
}


class Run:
    """Build it, and call each method, on every rank."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        notices: Notices,
        timeout: timedelta,
        process_group_backend: str | None,
    ) -> None:
        rank, size = (dist.get_rank(), dist.get_world_size()) if trainer.world_size > 1 else (0, 1)
        self.trainer, self.notices = trainer, notices
        self.ranks = Ranks(rank, options.mesh_shape(size, trainer.num_nodes), timeout)
        if self.ranks.fallback:
            notices.say(
                "gloo",
                f"Flags and counts go over NCCL, which is slower, as {self.ranks.fallback}. Set GLOO_SOCKET_IFNAME to "
                "the exact name of an interface over which the nodes reach each other.",
            )
        scratch = options.scratch_in(trainer.default_root_dir)
        model, device = trainer.lightning_module, trainer.strategy.root_device
        self.session = Session(
            model, options, training_of(trainer), self.ranks, device, notices, scratch, process_group_backend
        )
        self.is_fitting = self.session.job.training.is_fitting
        self.progress = Progress(trainer, self.session, self._note_gradients) if self.is_fitting else None
        self._preemption: preemption.Preemption | None = None
        self.budgeting: Budgeting | None = None
        self.enforcement: Enforcement | None = None
        self.resumed_sharding: Mapping[str, Any] = {}  # what a checkpoint says of the budget's choice
        self.is_open, self.is_accumulating, self._has_updated = True, False, False
        self._tensor: TensorParallelLoop | None = None
        self._are_ranks_in_step = self._is_first_training_step = True
        self._resources, self._adaptations, self._watching = ExitStack(), ExitStack(), ExitStack()
        self._resources.enter_context(self.ranks.watching())
        self._resources.enter_context(same_checkpoint(trainer, self.ranks, scratch, notices))
        self._resources.enter_context(callbacks.building_averages(trainer, self.session))
        if self.progress:
            self._resources.enter_context(self.progress.following())

    # Setting up and tearing down

    def plan(self, optimizers: Sequence[Optimizer] | None = None) -> ZeroSettings:
        """Lets a memory budget choose the ZeRO stage and offload: at the first call, and again with the optimizers."""
        session = self.session
        if session.options.memory_budget and not self.budgeting:
            from lightning_memopt.budget.controller import Budgeting
            from lightning_memopt.budget.enforcement import Enforcement
            from lightning_memopt.budget.lightning import Loop

            lightning.require(lightning.PLANNER, self.trainer)
            session.materialize()
            self.budgeting = Budgeting(loop := Loop(self.trainer), session)
            self.enforcement = Enforcement(loop, session, self.budgeting, self._reshard_if_due)
            self._watching.enter_context(self.enforcement.running())
            session.budget = self.budgeting.budget - self.budgeting.watch.overhead
            session.settings = self.budgeting.before_optimizers()
        if self.budgeting and optimizers is not None:
            earlier, session.settings = (
                session.settings,
                self.budgeting.with_optimizers(optimizers, self.resumed_sharding),
            )
            self._unwrap_unless_replicated(session.settings)
            if earlier.stage and not session.settings.stage:  # the optimizer has turned out not to allow ZeRO
                strategy: Any = self.trainer.strategy
                strategy.model_to_device()
                strategy.configure_ddp()
        return session.settings

    def set_up(self, lightnings_own: Callable[[], None]) -> None:
        trainer, session = self.trainer, self.session
        session.job.training = training_of(trainer)  # `setup` hooks may have changed it
        _require_replayable(trainer, session.options)
        if self.ranks.tensor.size > 1:
            self._tensor = TensorParallelLoop(trainer, session, self.notices)

        def build_optimizers() -> Sequence[Optimizer]:
            if self.budgeting:
                setting_up.enter_context(self.budgeting.setting_up())
            with self._not_broadcasting_shards(), self._tensor.setting_up() if self._tensor else nullcontext():
                lightnings_own()
            return trainer.optimizers if self.is_fitting else []

        with ExitStack() as setting_up:
            context = trainer.precision_plugin.forward_context
            session.prepare(self.plan, build_optimizers, context, callbacks.averages(trainer))
        if self.progress:
            self._preemption = preemption.Preemption(trainer, session)
            self._resources.enter_context(self._preemption.watching())
            self._resources.enter_context(self.progress.window.watching())
        self._adapt()

    def hold(self, context: AbstractContextManager[None]) -> None:
        """Keeps the context open until the run ends."""
        self._resources.enter_context(context)

    def _adapt(self) -> None:
        trainer, session, enter = self.trainer, self.session, self._adaptations.enter_context
        if self.enforcement:
            enter(lightning.around_closures(trainer, self.enforcement.surviving))
        if self._tensor:
            enter(self._tensor.adapting())
        if session.is_spread:
            enter(self._routing_gradients())
            enter(callbacks.serving_full_weights(trainer, session))
        if session.deepspeed and session.deepspeed.optimizer:
            from lightning_memopt.trainer.deepspeed_step import DeepSpeedStep

            step = DeepSpeedStep(trainer, session.deepspeed.optimizer, session.job)
            enter(step.installed())
            enter(attributes(self, grad_norm=step.grad_norm))
        if self._preemption:  # last, so that the ranks vote before they wait for each other's all-gathers
            enter(self._preemption.watching_validation())

    def _unwrap_unless_replicated(self, settings: ZeroSettings) -> None:
        strategy = self.trainer.strategy
        if settings.stage and isinstance(strategy.model, DistributedDataParallel):
            detach_reducer(strategy.model)
            strategy.model = self.trainer.lightning_module
            gc.collect()  # its buckets

    def _reshard_if_due(self) -> None:
        """Moves to the sharding that a measured step has asked for. Call it only when the gradients are reduced."""
        trainer, budgeting = self.trainer, self.budgeting
        if not (budgeting and self.enforcement and budgeting.next_sharding):
            return
        with self.phase("while the run moved to another ZeRO stage"), budgeting.resharding() as settings:
            self.enforcement.start_over()
            self._adaptations.close()
            self._unwrap_unless_replicated(settings)
            self.session.reshard(settings, trainer.precision_plugin.forward_context, callbacks.averages(trainer))
            self._adapt()
            self.stream_callbacks()

    def _note_gradients(self) -> None:
        if self.enforcement:
            self.enforcement.are_gradients_spent = False

    def stream_callbacks(self) -> None:
        if self.session.mapped:
            self.session.mapped.stream(callbacks.tensors_of_callbacks(self.trainer))

    def _routing_gradients(self) -> AbstractContextManager[None]:
        """The strategy's own `post_backward` would come too late: after `on_after_backward`, which may read them."""
        precision, job = self.trainer.precision_plugin, self.session.job
        lightnings_own = precision.backward

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            with self.session.backward(loss, accumulating=self.is_accumulating):
                lightnings_own(loss, *args, **kwargs)

        def clip(optimizer: Optimizer, limit: float) -> None:
            clipping.clip_by_norm(weights_of(optimizer), limit, job)

        return methods(precision, backward=backward, clip_grad_by_norm=clip)

    def _not_broadcasting_shards(self) -> AbstractContextManager[None]:
        """Outside `fit` Lightning gives rank 0's weights to all. A backend that shards them does that itself."""
        model, session = self.trainer.lightning_module, self.session
        is_own = [session.settings.shards_weights or session.job.placements.cut_of(each) for each in model.parameters()]
        names = [name for (name, _), flag in zip(model.named_parameters(), is_own, strict=True) if flag]
        return lightning.not_broadcasting(model, names) if names and not self.is_fitting else nullcontext()

    def fail(self, exception: BaseException) -> None:
        """Ends the other ranks too. If one of them failed first, raises its error instead."""
        self._are_ranks_in_step = self.ranks.size == 1
        if isinstance(exception, Exception):
            cause = self.ranks.report_failure(exception)
            self._are_ranks_in_step = cause is None
            if cause is not None:
                self._resources.callback(dist.destroy_process_group)
            if cause is not None and cause is not exception:
                lightning.abandon(self.trainer)
                raise cause from None

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Names what the run does within this context, in case that passes a memory budget."""
        return self.enforcement.excesses.phase(name) if self.enforcement else nullcontext()

    def close(self) -> None:
        self.is_open = False
        with self._resources, self._watching:
            self._adaptations.close()
            self.session.close(in_step=self._are_ranks_in_step)
            if self.progress:
                self.progress.end()

    def report(self) -> Report | None:
        report = self.session.report() if self.session.is_prepared else None
        return self.enforcement.added_to(report) if report and self.enforcement else report

    # Data

    def prepare_loader(self, loader: object) -> None:
        if self._tensor:
            self._tensor.prepare_loader(loader)
        if self.is_fitting and isinstance(loader, DataLoader) and loader.num_workers:
            self._resources.enter_context(preemption.shielding_workers(self.trainer, loader))

    def batch_to_use(self, batch: Any) -> Any:
        return self._tensor.same_batch(batch) if self._tensor else batch

    # Steps

    def begin_batch(self, index: int) -> None:
        if self.enforcement and self.enforcement.are_gradients_spent:
            self._reshard_if_due()
        self.session.follow(self.trainer.optimizers)
        self.session.begin_training_step(batches_left(self.trainer, index))

    def before_backward(self) -> None:
        if self.progress:
            self.progress.window.note_backward()
        if self.enforcement:
            self.enforcement.before_backward()

    def update(self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        """`step` makes the optimizer's step with a closure."""
        result = self._update(optimizer, closure, step)
        if self.progress:
            self.progress.window.note_step(optimizer)
        return result

    def _update(
        self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]
    ) -> Any:
        if not (self.budgeting and self.enforcement):
            return step(closure)
        is_first, self._has_updated = not self._has_updated, True
        # A backend must be in place before the step begins. PyTorch's own optimizers do nothing before their closure.
        is_plain = type(optimizer).__module__.startswith("torch.optim") and not has_users_step_hooks(optimizer)
        if is_first and is_plain and self.budgeting.may_reshard and not self.session.job.training.is_manual:
            results, again = [closure()], closure
            self._reshard_if_due()

            def closure() -> Any:
                return results.pop() if results else again()

        return self.enforcement.updating(optimizer, closure, partial(step, closure))

    def step(self, name: str, step: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        """Runs the module's method of that name, which `step` calls with `arguments`."""
        session, kind = self.session, _KINDS[name]

        def run(guard: MemoryGuard | None = None) -> Any:
            with self._tensor.step() if self._tensor else nullcontext():
                return session.run(step, kind, accumulating=self.is_accumulating, guard=guard)

        if self.enforcement:
            forward = partial(self.enforcement.forward, name, run, arguments[0])
            is_in_closure = kind == "training" and not session.job.training.is_manual
            output = forward() if is_in_closure else self.enforcement.surviving(forward)
        else:
            output = run()
        if kind == "training" and self._is_first_training_step:
            self._is_first_training_step = False
            session.blocks.review_first_training_step(session.state_bytes())
        return output

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with attributes(self, is_accumulating=True):
            yield

    def grad_norm(self) -> Tensor:
        return clipping.grad_norm(self.session.job.model.parameters(), self.session.job)


def _require_replayable(trainer: Trainer, options: Options) -> None:
    is_fp8 = isinstance(trainer.precision_plugin, lightning.package_of(trainer).plugins.TransformerEnginePrecision)
    if is_fp8 and options.replaces_checkpointing:
        raise ConfigurationError(
            "Transformer Engine updates its scales after each forward pass, so a block that is recomputed would "
            'give other values. Set recompute="off", or choose another `precision`.'
        )
