"""Prepares a model for one run, and carries it through the steps. It knows no Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._notices import Notices
from lightning_memopt._optimizer_step import before_update, fused_on_cpu, is_fusable
from lightning_memopt.blocks.blocks import Blocks
from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.device import device_of
from lightning_memopt.device.heap import Heap
from lightning_memopt.device.relocation import to_memory
from lightning_memopt.device.state_files import copy_on_file, drop_pages
from lightning_memopt.loss.chunked_loss import ChunkedLoss
from lightning_memopt.loss.discovery import heads_of
from lightning_memopt.options import Options
from lightning_memopt.parallel import meta
from lightning_memopt.parallel.data import selection
from lightning_memopt.parallel.data.base import DataParallel, Job, StepKind
from lightning_memopt.parallel.data.settings import Training, ZeroSettings
from lightning_memopt.parallel.mesh import one_process_group
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import Copies
from lightning_memopt.parallel.tensor.model import SplitModel
from lightning_memopt.parallel.tensor.weights import Splits
from lightning_memopt.planner.setting import Plan
from lightning_memopt.report import Report

Context = Callable[[], AbstractContextManager[Any]]


class Session:
    """Every rank must call each method."""

    blocks: Blocks

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        training: Training,
        ranks: Ranks,
        device: torch.device,
        notices: Notices,
        scratch: Path,
        process_group_backend: str | None = None,
    ) -> None:
        self.options, self.settings = options, options.zero
        self.budget: int | None = None
        group = partial(one_process_group, device, process_group_backend) if ranks.size == 1 else nullcontext
        self.job = Job(
            model,
            training,
            ranks,
            device,
            Splits(ranks.tensor, device),
            Copies(ranks),
            notices,
            scratch,
            self._room,
            group,
        )
        self.backend = DataParallel(ZeroSettings(0), self.job)
        self.tensor: SplitModel | None = None
        self.optimizers: Sequence[Optimizer] = ()
        self.is_prepared = False
        self._backend_reason: str | None = None
        self._loss: ChunkedLoss | None = None
        self._materialized: list[Tensor] = []
        self._wrappers = ExitStack()
        self._heap = (
            Heap(training.processes, is_frugal=options.replaces_checkpointing) if device_of(device).is_host else None
        )

    # Setting up

    def prepare(
        self, plan: Callable[[], ZeroSettings], set_up: Callable[[], Sequence[Optimizer]], forward_context: Context
    ) -> None:
        """`plan` chooses what the options leave open. `set_up` places the model and builds the optimizers."""
        job = self.job
        with job.ranks.failing_together():
            self.materialize()
            meta.require_initialized(job.model, self._materialized)
        self._materialized.clear()

        # 1. Split the layers.
        if job.ranks.tensor.size > 1:
            self.tensor = SplitModel(job.model, self.options.tensor_parallel_plan, job.splits, job.ranks, job.device)

        # 2. Build the optimizers. They come before the sharding, which keeps the Parameters, and decide its backend.
        self.settings = plan()
        if device_of(job.device).is_host and not self._keeps_weights_apart:
            to_memory(job.model.parameters())
        with self.spilling() if self._keeps_weights_apart else nullcontext():  # a precision may convert them
            self.optimizers = set_up()

        # 3. Shard the weights, the gradients and the optimizers' state.
        with job.ranks.failing_together():
            blocks = find_blocks(job.model, self.options.layers)
            if self.tensor:
                self.tensor.require_splittable(self.optimizers, self.settings.optimizer_device(job.device))
        self._use_backend(self.optimizers)
        selection.review_config(self.settings, self.backend)
        with job.ranks.failing_together():
            self.blocks = Blocks(
                job.model, blocks, self.options, job.device, forward_context, job.notices, self._heap, job.ranks.gather
            )
        if self.tensor:
            self.tensor.watch(self.optimizers, is_fitting=job.training.is_fitting)
        self.backend.shard(self.blocks.modules, self.optimizers)
        self.is_prepared = True

        # 4. Wrap the blocks in the engine and recompute, and the heads in the chunked loss.
        self._wrap()
        if self.tensor:
            self.tensor.seal(job.copies)

    @property
    def is_sharded(self) -> bool:
        """Outside `fit` there are only weights to shard."""
        return self.settings.shards_weights or bool(self.settings.stage and self.job.training.is_fitting)

    @property
    def _keeps_weights_apart(self) -> bool:
        """Tells whether the backend takes the full weights out of memory."""
        settings, job = self.settings, self.job
        return settings.shards_weights and (job.ranks.size > 1 or settings.offloads_weights(job.device))

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the code that builds the model, which a backend may shard as it appears."""
        return self.backend.building() if self.shards_as_it_builds else nullcontext()

    @property
    def shards_as_it_builds(self) -> bool:
        if self.settings.shards_weights:
            self._use_backend(None)
        return self.backend.name == "deepspeed"

    def spilling(self) -> AbstractContextManager[None]:
        """Within this context new weights, and copies of weights, go to files if the full model is not to be held."""
        job, options = self.job, self.options
        building = options.building(job.device, job.training.processes, job.scratch, job.notices)
        if building is None or self.is_prepared:
            return nullcontext()
        # Those that exist wait for their backend, unless it is known to want them there or a budget would count them.
        takes_all = options.zero.offload_path and (options.memory_budget or options.zero.backend == "torch")
        return building.spilling(job.model if takes_all else None)

    def materialize(self) -> None:
        with self.spilling():
            self._materialized += meta.materialize(self.job.model)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Comes before each batch, since hooks may unfreeze weights, add some, or replace an optimizer."""
        for weight in self.job.model.parameters() if self.is_sharded or self.tensor else ():
            self.job.require_values(weight)
        seals = self.job.splits.seals
        with seals.lifted():
            outgrown = self.backend.follow(optimizers)
        self.optimizers = seals.optimizers = optimizers
        if outgrown:
            with seals.lifted(state=True):
                self._wrappers.close()
                self._use_backend(optimizers, outgrown)
                self.backend.shard(self.blocks.modules, optimizers)
                self._wrap()

    def _use_backend(self, optimizers: Sequence[Optimizer] | None, outgrown: str | None = None) -> None:
        if not self.is_sharded:
            return
        name, self._backend_reason = selection.choose(self.settings, self.job, optimizers, outgrown=outgrown)
        if self.settings.backend != self.options.zero.backend:
            self._backend_reason = "`memory_budget` planned for it"
        if name != self.backend.name or (name == "torch" and self.settings != self.backend.settings):
            self.backend.close(in_step=True)
            self.backend = selection.build(name, self.settings, self.job)
        self.backend.settings = self.settings

    def _wrap(self) -> None:
        enter, gathering = self._wrappers.enter_context, self.backend.gathering
        enter(self.blocks.installed(self.tensor.gathering(gathering) if self.tensor else gathering))
        options = self.options
        is_open = not (options.memory_budget or options.layers or self.tensor or self.backend.has_sharded_weights)
        if options.replaces_checkpointing and is_open and self.job.training.is_fitting:
            self.blocks.look_beside(heads_of(self.job.model) if options.chunked_loss else ())
        if fallback := self.options.chunked_loss_fallback:
            self.job.notices.say(fallback, f"The loss is not chunked, as {fallback}.")
        if self.options.chunked_loss:
            job, device, folder = self.job, device_of(self.job.device), self.settings.offload_path
            is_streaming = folder and device.is_host and self.backend.name == "torch"
            copy = partial(copy_on_file, folder) if folder and is_streaming else Tensor.clone
            self._loss = ChunkedLoss(
                job.model, self.blocks.modules, device, job.notices, same_graph=self.backend.needs_same_graph, copy=copy
            )
            enter(self._loss.installed())
        for optimizer in self.optimizers:
            enter(fused_on_cpu(optimizer))
            if self._loss:  # manual optimization
                enter(
                    before_update(
                        optimizer, partial(self._loss.compute_survivors, "they were kept beyond the optimizer's step")
                    )
                )

    def close(self, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless its weights are sharded and the ranks are no longer `in_step`."""
        job = self.job
        with ExitStack() as stack:
            if self.tensor:
                stack.callback(self.tensor.close, in_step=in_step)
            stack.callback(self.backend.close, in_step=in_step)
            stack.callback(job.splits.seals.remove)
            if self._heap:
                stack.callback(self._heap.close)
            self._wrappers.close()
            if self.is_prepared:
                self.blocks.close()
                if in_step and self.has_sharded_weights:
                    job.copies.gather(job.host_room())
        for weight in job.model.parameters() if in_step and self.is_sharded else ():
            job.require_values(weight)

    # Steps

    def begin_training_step(self, steps_left: int | None) -> None:
        """Comes before each batch. `steps_left` counts batches, and is None if the run may end at any time."""
        if self._heap:
            self._heap.begin_step(may_keep=self.blocks.has_room and not self.is_sharded)
        self.blocks.begin_training_step(steps_left)
        if self._loss:
            self._loss.multiply_with(self.blocks.products)

    def run(self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool = False) -> Any:
        loss = None if kind == "prediction" else self._loss

        def wrapped() -> Any:
            with self.blocks.step(), loss.step(training=kind == "training") if loss else nullcontext():
                return self.blocks.revising(step) if kind == "training" else step()

        with self._stepping():
            return self.backend.forward(wrapped, kind, accumulating=accumulating)

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        with self._stepping(), self.job.splits.seals.lifted(), self.backend.backward(loss, accumulating=accumulating):
            yield

    def _stepping(self) -> AbstractContextManager[None]:
        return self.tensor.stepping() if self.tensor else nullcontext()

    def after_backward(self) -> None:
        if self.tensor:
            self.tensor.after_backward()
        if self._loss:
            self._loss.compute_kept_gradients()
        # The engine keeps its memory for the next step, unless the update's temporaries would come on top.
        has_temporaries = self.is_sharded or not all(map(is_fusable, self.optimizers))
        must_wait = device_of(self.job.device).is_asynchronous
        if has_temporaries and (self.budget or not must_wait):
            self.blocks.trim()

    def trim(self) -> None:
        """Returns the memory that the engine keeps for the next step. Another thread may call it."""
        drop_pages()
        if self.is_prepared:
            self.blocks.trim()

    def use_plan(self, blocks: Mapping[str, nn.Module], plan: Plan, *, on_engine: bool, has_room: bool) -> None:
        self.blocks.use(blocks, plan.recompute)
        self.blocks.uses_engine, self.blocks.has_room = on_engine, has_room
        if self._loss:
            self._loss.limit_pieces(plan.loss_rows)
        self.backend.keep_at_most(plan.sharding.resident)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this context, which a rank may enter alone, blocks run as they are and gather no weights."""
        with (
            self.blocks.suspended(),
            self._loss.suspended() if self._loss else nullcontext(),
            self.backend.suspended(),
            self.job.splits.seals.lifted(),
        ):
            yield

    # Full weights

    @property
    def has_sharded_weights(self) -> bool:
        return self.backend.has_sharded_weights or self.tensor is not None

    @contextmanager
    def gathered(self, *, if_they_fit: bool = False) -> Iterator[None]:
        """Within this context weights are full, as is what was computed from them, and changes to both are kept."""
        job = self.job
        if not self.has_sharded_weights:
            yield
            return
        needed = sum(weight.nbytes for weight in job.model.parameters())
        if if_they_fit:
            job.ranks.barrier("Saving a checkpoint")
        fits = not if_they_fit or all(job.ranks.gather(needed <= self._room(job.device)))
        with (
            self.backend.gathered(fits=fits),
            self.tensor.gathered() if self.tensor else nullcontext(),
            job.copies.gathered(Tensor.detach if fits else job.host_room(in_memory=False)),
        ):
            yield

    def full_value(self, weight: nn.Parameter) -> Tensor:
        """Call it with the seals of tensor parallelism lifted."""
        own, splits = self.backend.full_value(weight), self.job.splits
        return splits.joined(weight, own) if splits.is_part(weight) else own

    def _room(self, device: torch.device) -> int:
        """Returns how much a rank may take on `device` for full tensors."""
        memory = device_of(device)
        room = memory.share(memory.free(), self.job.ranks.size) // 2
        return min(room, self.budget - memory.in_use()) if self.budget and device == self.job.device else room

    def state_bytes(self) -> int:
        """Returns what weights, gradients and two moments take on this rank, by the ZeRO paper's formula."""
        weights, ranks = list(self.job.model.parameters()), self.job.ranks.data.size
        trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
        by_stage = (2 * trained, trained, sum(weight.nbytes for weight in weights))
        return sum(count // (ranks if self.settings.stage > index else 1) for index, count in enumerate(by_stage))

    def report(self) -> Report:
        options = self.options
        loss = self._loss.outcome() if self._loss else (False, options.chunked_loss_fallback or "chunked_loss=False")
        report = Report(self.blocks.reports(), self.settings.stage, self.settings.offload, *self.blocks.counts(), *loss)
        reason = "; ".join(filter(None, [self._backend_reason, *self.backend.limits])) or None
        return replace(
            report,
            zero_backend=self.backend.name,
            zero_backend_reason=reason,
            offloaded_state=self.backend.offloaded_bytes(),
            gloo_fallback=self.job.ranks.fallback,
        )
