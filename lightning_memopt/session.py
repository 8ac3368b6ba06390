"""Prepares a model for one run, and carries it through the steps. It knows no Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import RECOMPUTE
from lightning_memopt.blocks.autotune import Autotuner
from lightning_memopt.blocks.block import BlockSetup
from lightning_memopt.blocks.blocks import Blocks
from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.blocks.recompute.advice import RecomputeAdvice
from lightning_memopt.device import device_of
from lightning_memopt.device.heap import Heap
from lightning_memopt.device.relocation import to_memory
from lightning_memopt.device.state_files import copy_on_file, drop_pages
from lightning_memopt.device.watch import MemoryWatch
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.capture import Engine
from lightning_memopt.engine.selection import backend_for
from lightning_memopt.errors import Notices
from lightning_memopt.loss.chunked_loss import ChunkedLoss
from lightning_memopt.loss.discovery import heads_of
from lightning_memopt.loss.head import HeadSize
from lightning_memopt.optim.fused import fused_on_cpu, is_fusable
from lightning_memopt.optim.hooks import before_update
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.options import Options
from lightning_memopt.parallel import meta
from lightning_memopt.parallel.mesh import one_process_group
from lightning_memopt.parallel.placements import Placements
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import DerivedShards
from lightning_memopt.parallel.tensor.model import SplitModel
from lightning_memopt.parallel.tensor.vocabulary import vocabulary_shard
from lightning_memopt.parallel.zero import selection
from lightning_memopt.parallel.zero.deepspeed import config, support
from lightning_memopt.parallel.zero.interface import Backend, Job, StepKind
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings
from lightning_memopt.parallel.zero.torch.step import ShardedStepBackend
from lightning_memopt.report import Report

if TYPE_CHECKING:
    from lightning_memopt.parallel.zero.deepspeed.backend import DeepSpeedBackend
    from lightning_memopt.parallel.zero.torch.mapped import MappedBackend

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
        heap = Heap(device, training.processes, is_tight=options.replaces_checkpointing)
        copies = DerivedShards(ranks)
        placements = Placements(model, ranks, device, copies)
        self.job = Job(model, training, ranks, device, placements, copies, notices, heap, scratch, self._room, group)
        self.backend = Backend(ZeroSettings(0), self.job)
        self.tensor: SplitModel | None = None
        self.optimizers: Sequence[Optimizer] = ()
        self.is_prepared = False
        self._loss: ChunkedLoss | None = None
        self._materialized: list[Tensor] = []
        self._wrappers = ExitStack()

    # Setting up

    def prepare(
        self,
        plan: Callable[[Sequence[Optimizer] | None], ZeroSettings],
        set_up: Callable[[], Sequence[Optimizer]],
        forward_context: Context,
        averages: Sequence[nn.Module],
    ) -> None:
        """`set_up` places the model and builds the optimizers. `plan` chooses what is open, before and after that."""
        job = self.job
        with job.ranks.failing_together():
            self.materialize()
            meta.require_initialized(job.model, self._materialized)
        self._materialized.clear()

        # 1. Split the layers.
        if job.ranks.tensor.size > 1:
            plan_given, keep = self.options.tensor_parallel_plan, job.host_room(in_memory=False)
            self.tensor = SplitModel(job, plan_given, keep, even=self.settings.backend == "deepspeed")

        # 2. Build the optimizers. They come before the sharding, which keeps the Parameters.
        self.settings = plan(None)
        if device_of(job.device).is_host and not self._keeps_weights_apart:
            to_memory(job.model.parameters())
        with self.spilling() if self._keeps_weights_apart else nullcontext():  # a precision may convert them
            self.optimizers = set_up()
        self.settings = plan(self.optimizers)
        self._shard_and_wrap(forward_context, averages)

    def reshard(self, settings: ZeroSettings, forward_context: Context, averages: Sequence[nn.Module]) -> None:
        """Moves to another backend of PyTorch's, which takes over the gradients and the optimizers' state."""
        job = self.job
        gradients = {weight: weight.grad for weight in job.model.parameters()}
        self._wrappers.close()
        if self.has_sharded_weights:
            job.copies.gather(job.host_room())
        job.placements.unwrap()
        self.backend.close(in_step=True)
        self.settings, self.backend = settings, Backend(ZeroSettings(0), job)
        for weight in gradients:
            weight.grad = None
        self._shard_and_wrap(forward_context, averages)
        for weight, gradient in gradients.items():
            weight.grad = gradient

    def _shard_and_wrap(self, forward_context: Context, averages: Sequence[nn.Module]) -> None:
        job = self.job
        # 3. Shard the weights, the gradients and the optimizers' state.
        with job.ranks.failing_together():
            blocks = find_blocks(job.model, self.options.layers)
        if self.is_sharded:
            self._start_backend(self.optimizers)
        elif self.tensor:
            self.backend = ShardedStepBackend(ZeroSettings(0), job)
        if self.settings.user_config:
            config.review(self.settings, job.training, job.notices)
        with job.ranks.failing_together():
            setup = self._block_setup(forward_context)
        self.backend.shard(list(blocks.values()), self.optimizers, averages)

        # 4. Wrap the blocks in the engine and recompute, and the heads in the chunked loss.
        setup = replace(setup, gathering=self.backend.gathering, has_sharded_weights=self.has_sharded_weights)
        self.blocks = Blocks(job.model, blocks, self.tensor.wrap(setup) if self.tensor else setup)
        self.is_prepared = True
        self._wrap()

    @property
    def is_sharded(self) -> bool:
        """Outside `fit` there are only weights to shard."""
        return self.settings.shards_weights or bool(self.settings.stage and self.job.training.is_fitting)

    @property
    def is_spread(self) -> bool:
        """Tells whether ranks hold different parts of the state, by ZeRO or by tensor parallelism."""
        return self.is_sharded or self.job.ranks.tensor.size > 1

    @property
    def _keeps_weights_apart(self) -> bool:
        """Tells whether the backend takes the full weights out of memory."""
        settings, job = self.settings, self.job
        return settings.shards_weights and (job.ranks.size > 1 or settings.offloads_weights(job.device))

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the code that builds the model, which DeepSpeed shards as it appears."""
        if self.settings.is_in_lockstep:
            self._start_backend(None)
        return self.deepspeed.building() if self.deepspeed else nullcontext()

    @property
    def deepspeed(self) -> "DeepSpeedBackend | None":
        return cast("DeepSpeedBackend", self.backend) if self.backend.name == "deepspeed" else None

    @property
    def mapped(self) -> "MappedBackend | None":
        """Is the backend if the model computes on mapped files."""
        return cast("MappedBackend", self.backend) if hasattr(self.backend, "stream") else None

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
        for weight in self.job.model.parameters() if self.is_spread else ():
            self.job.require_values(weight)
        with self.job.placements.local():
            self.backend.follow(optimizers)
        self.optimizers = optimizers

    def _start_backend(self, optimizers: Sequence[Optimizer] | None) -> None:
        """`optimizers` is None while the model is still to be built."""
        if self.settings.backend == "deepspeed":
            support.require(self.settings, self.job, optimizers)
        elif self.options.zero.stage and self.options.backend_reason == selection.DEFAULT:
            self._advise_on_master_weights(optimizers or ())
        if not self.backend.name:
            self.backend = selection.build(self.settings, self.job)
        self.backend.settings = self.settings

    def _advise_on_master_weights(self, optimizers: Sequence[Optimizer]) -> None:
        if any(each.requires_grad and each.itemsize == 2 for own in optimizers for each in weights_of(own)):
            self.job.notices.say(
                "masters",
                'The optimizer updates 16-bit weights in 16 bits, as under `ddp`. Set zero_backend="deepspeed" for '
                'float32 master weights, or zero_backend="torch" to leave things as they are.',
            )

    def _block_setup(self, forward_context: Context) -> BlockSetup:
        options, job, engine, autotuner = self.options, self.job, None, None
        if options.engine_fallback:
            job.notices.say("engine", f"The blocks run in eager PyTorch, as {options.engine_fallback}.")
        if options.engine != "torch":
            backend = backend_for(options.engine, job.device, lambda: options.cache_folder, job.notices)
            engine = Engine(
                options.engine, backend, job.notices, strict=options.strict, is_chosen=options.engine_is_chosen
            )
        if engine and options.autotunes:
            autotuner = Autotuner(GraphCache(options.cache_folder / "timings", job.notices), engine, job.ranks.gather)
        is_open = options.recompute is None and not options.memory_budget and not RECOMPUTE.obstacle()
        return BlockSetup(
            recompute=options.recompute,
            replaces_checkpointing=options.replaces_checkpointing,
            has_budget=options.memory_budget is not None,
            engine=engine,
            autotuner=autotuner,
            engine_fallback=options.engine_fallback,
            advice=RecomputeAdvice() if is_open else None,
            forward_context=forward_context,
            heap=job.heap,
            notices=job.notices,
            heads=heads_of(job.model) if options.chunked_loss else (),
            peers=job.ranks.tensor,
        )

    def _wrap(self) -> None:
        enter, options = self._wrappers.enter_context, self.options
        enter(self.blocks.installed())
        if options.replaces_checkpointing and self.job.training.is_fitting and not self.settings.is_in_lockstep:
            self.blocks.follow_activations(may_add_blocks=not (options.layers or options.memory_budget))
        if fallback := self.options.chunked_loss_fallback:
            self.job.notices.say(fallback, f"The loss is not chunked, as {fallback}.")
        if self.options.chunked_loss:
            job, device, folder = self.job, device_of(self.job.device), self.settings.offload_path
            is_streaming = folder and device.is_host and self.backend.name == "torch"
            copy = partial(copy_on_file, folder) if folder and is_streaming else Tensor.clone
            same_graph = bool(self.deepspeed) and self.settings.stage > 1  # it reduces gradients as they arrive
            self._loss = ChunkedLoss(
                job.model,
                self.blocks.modules,
                device,
                job.notices,
                same_graph=same_graph,
                copy=copy,
                shard_of=vocabulary_shard,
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
                stack.callback(self.tensor.close, job.host_room, in_step=in_step)
            stack.callback(self.backend.close, in_step=in_step)
            stack.callback(job.placements.unwrap)
            stack.callback(job.heap.close)
            self._wrappers.close()
            if self.is_prepared and in_step and self.has_sharded_weights:
                job.copies.gather(job.host_room())
        for weight in job.model.parameters() if in_step and self.is_sharded else ():
            job.require_values(weight)

    # Steps

    def begin_training_step(self, steps_left: int | None) -> None:
        """Comes before each batch. `steps_left` counts batches, and is None if the run may end at any time."""
        self.job.heap.begin_step(may_keep=self.blocks.has_room and not self.is_sharded)
        self.blocks.begin_training_step(steps_left)
        if self._loss:
            self._loss.multiply_with(self.blocks.matmul)

    def run(
        self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool = False, guard: MemoryGuard | None = None
    ) -> Any:
        loss = None if kind == "prediction" else self._loss

        def wrapped() -> Any:
            with loss.step(training=kind == "training") if loss else nullcontext():
                return self.blocks.run(step, is_training=kind == "training", guard=guard)

        with self._stepping():
            return self.backend.forward(wrapped, kind, accumulating=accumulating)

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        with self._stepping(), self.backend.backward(loss, accumulating=accumulating):
            yield

    def _stepping(self) -> AbstractContextManager[None]:
        return self.tensor.stepping() if self.tensor else nullcontext()

    def after_backward(self, loss: Tensor) -> None:
        if self.tensor:
            self.tensor.after_backward(loss)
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

    def use_plan(
        self,
        blocks: Mapping[str, nn.Module],
        modes: Mapping[str, str],
        loss_rows: int | None,
        resident: int,
        watch: MemoryWatch,
        *,
        has_room: bool,
    ) -> None:
        on_engine = self.options.engine_is_chosen and self.options.engine != "torch"
        self.blocks.use_plan(blocks, modes, on_engine=on_engine, has_room=has_room)
        if self._loss:
            self._loss.limit_pieces(loss_rows, watch.make_room)
        if self.mapped:
            self.mapped.keep_resident(resident)

    def deferred_heads(self) -> list[HeadSize]:
        return self._loss.deferred_heads() if self._loss else []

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
        keep = Tensor.detach if fits else job.host_room(in_memory=False)
        with (
            self.backend.gathered(fits=fits),
            self.tensor.gathered(keep) if self.tensor else nullcontext(),
            job.copies.gathered(keep),
        ):
            yield

    def _room(self, device: torch.device) -> int:
        """Returns how much a rank may take on `device` for full tensors."""
        memory = device_of(device)
        room = memory.share(memory.free(), self.job.ranks.size) // 2
        return min(room, (self.budget - memory.in_use()) // 2) if self.budget and device == self.job.device else room

    def state_bytes(self) -> int:
        """Returns what weights, gradients and two moments take on this rank, by the ZeRO paper's formula."""
        with self.job.placements.local():
            sizes = [(weight.nbytes, weight.requires_grad) for weight in self.job.model.parameters()]
        trained, ranks = sum(count for count, is_trained in sizes if is_trained), self.backend.mesh.shard.size
        by_stage = (2 * trained, trained, sum(count for count, _ in sizes))
        return sum(count // (ranks if self.settings.stage > index else 1) for index, count in enumerate(by_stage))

    def report(self) -> Report:
        options, mesh = self.options, self.backend.mesh
        loss = self._loss.outcome() if self._loss else (False, options.chunked_loss_fallback or "chunked_loss=False")
        report = Report(self.blocks.reports(), self.settings.stage, self.settings.offload, *self.blocks.counts(), *loss)
        reason = "; ".join(filter(None, [self.backend.name and options.backend_reason, *self.backend.limits])) or None
        shards = mesh.shard.size if self.is_sharded else 1
        return replace(
            report,
            zero_backend=self.backend.name,
            zero_backend_reason=reason,
            offloaded_state=self.backend.offloaded_bytes,
            gloo_fallback=mesh.fallback,
            mesh=(mesh.data.size // shards, shards, mesh.tensor.size),
        )
