"""The strategy that users pass to the Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_memopt import options
from lightning_memopt._compat import importing, lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._notices import Notices
from lightning_memopt._scoped import attributes, environment
from lightning_memopt.blocks.blocks import Blocks, StepKind
from lightning_memopt.blocks.discovery import Selector
from lightning_memopt.errors import MemOptError
from lightning_memopt.options import PathLike
from lightning_memopt.parallel.data.settings import ZeroSettings
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.tensor.weights import Splits
from lightning_memopt.report import Report
from lightning_memopt.trainer import preemption, sampling
from lightning_memopt.trainer.checkpoint_broadcast import same_checkpoint
from lightning_memopt.trainer.checkpoints import Checkpoints
from lightning_memopt.trainer.collectives import DataParallelCollectives
from lightning_memopt.trainer.devices import OnAnyDevices, one_process_group

if TYPE_CHECKING:
    from lightning_memopt.trainer.budget import Budgeting
    from lightning_memopt.trainer.tensor_parallel import TensorRun
    from lightning_memopt.trainer.zero_run import ZeroRun


class StrategyMixin(DataParallelCollectives, OnAnyDevices):
    """Training with ONNX Runtime, recompute, ZeRO and tensor parallelism. No option changes what is learned.

    Args:
        engine: What runs the forward and backward of the model's blocks. `"auto"` is ONNX Runtime on a CPU, and
            eager PyTorch on a GPU.
        strict: Raise unless the linear layers of every block really run on `engine`, which `"auto"` makes `"ort"`.
        layers: The blocks, as module classes or name globs. By default the repeated ones are found.
        recompute: `"layer"` keeps only each block's inputs for the backward pass, and `"selective"` recomputes the
            cheap operators. By default `ORTMODULE_MEMORY_OPT_LEVEL` decides; else it is off, with advice.
        chunked_loss: A vocabulary projection that feeds cross-entropy is computed in pieces, and never whole.
        zero_stage: Partitions optimizer state (1), also gradients (2), also weights (3). By default the lowest
            that the other options need.
        offload: Keeps optimizer state, or with `"all"` the weights too, in host memory.
        offload_path: A folder to offload to instead of host memory.
        tensor_parallel: How many ranks split each layer, as in Megatron. The rest of the parallelism is over data.
        tensor_parallel_plan: Name globs mapped to `"column"`, `"row"`, the sizes of a fused column's parts,
            `"shared"` or `"divide"`. GPT-2, BART and Hugging Face models that declare a plan need none.
        memory_budget: The most that a device may hold, as `"6GiB"`, `"80%"` or bytes. The strategy then chooses the
            fastest recompute for each block, loss chunk, ZeRO stage and offload among those left unset.
        sharded_checkpoints: Each rank writes its own shard into a folder, instead of rank 0 one ordinary file.
        deepspeed_config: Further DeepSpeed settings, as a dict or a JSON file.
        cache_dir: Where ONNX graphs are cached. By default the platform's user cache.
        **kwargs: As for `DDPStrategy`.
    """

    strategy_name = "memopt"

    def __init__(
        self,
        *,
        engine: Literal["auto", "ort", "torch", "inductor"] = "auto",
        strict: bool = False,
        layers: Selector | Sequence[Selector] | None = None,
        recompute: Literal["off", "selective", "layer", False] | None = None,
        chunked_loss: bool = True,
        zero_stage: Literal[0, 1, 2, 3] | None = None,
        zero_backend: Literal["deepspeed", "torch"] | None = None,
        offload: Literal["optimizer", "all"] | None = None,
        offload_path: PathLike | None = None,
        tensor_parallel: int = 1,
        tensor_parallel_plan: Mapping[str, str | Sequence[int]] | None = None,
        memory_budget: int | float | str | None = None,
        sharded_checkpoints: bool = False,
        deepspeed_config: Mapping[str, Any] | PathLike | None = None,
        cache_dir: PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options.resolve(
            engine=engine,
            strict=strict,
            layers=layers,
            recompute=recompute,
            chunked_loss=chunked_loss,
            zero_stage=zero_stage,
            zero_backend=zero_backend,
            offload=offload,
            offload_path=offload_path,
            tensor_parallel=tensor_parallel,
            tensor_parallel_plan=tensor_parallel_plan,
            memory_budget=memory_budget,
            sharded_checkpoints=sharded_checkpoints,
            deepspeed_config=deepspeed_config,
            cache_dir=cache_dir,
        )
        kwargs = options.without_wrapper_defaults(kwargs)
        options.check_ddp_arguments(kwargs, self._options, lightning.package_of(self).strategies.DDPStrategy)
        if options.only_for_ddp(kwargs):
            self._options = replace(self._options, stage_is_open=False)
        super().__init__(**kwargs)
        self._notices = Notices()
        self._checkpoints = Checkpoints(self._notices, sharded=sharded_checkpoints)
        self._ranks: Ranks | None = None
        self._blocks: Blocks | None = None
        self._zero: ZeroRun | None = None  # during a run
        self._tensor: TensorRun | None = None  # likewise
        self._budgeting: Budgeting | None = None  # likewise
        self._splits: Splits | None = None
        self._report: Report | None = None
        self._run = ExitStack()
        self._ranks_in_step = True
        self._is_first_training_step = True
        self._is_accumulating = False

    def __getstate__(self) -> dict[str, Any]:
        live = dict.fromkeys(("_ranks", "_blocks", "_zero", "_tensor", "_budgeting", "_splits", "_dropped_wrappers"))
        return super().__getstate__() | live | {"_run": ExitStack()}

    # Public

    def report(self) -> Report:
        """Where each block ran on this rank, in the current or latest run of the Trainer."""
        report = self._current_report() or self._report
        if report is None:
            raise MemOptError("There is nothing to report until the Trainer has run in this process.")
        return report

    def grad_norm(self) -> Tensor:
        """The 2-norm of the whole gradient, unscaled and before clipping. Call it in `on_before_optimizer_step`."""
        if self._zero and self._zero.step:
            return self._zero.step.grad_norm()
        if self._tensor:
            return self._tensor.model.grad_norm(self._module.parameters())
        gradients = [weight.grad for weight in self._module.parameters() if weight.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Within this context, which every rank must enter, weights are whole and changes to them are kept."""
        with (
            self._zero.zero.gathered(changed=True) if self._zero else nullcontext(),
            self._tensor.model.gathered() if self._tensor else nullcontext(),
        ):
            yield

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The size of the data-parallel group, and this rank's place in it."""
        over_all = super().distributed_sampler_kwargs if self.world_size > 1 else {"num_replicas": 1, "rank": 0}
        return {name: value // self._options.tensor_parallel for name, value in over_all.items()}

    # Setting up and tearing down

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == "fit"

    def setup_environment(self) -> None:
        super().setup_environment()
        self._options = self._options.usable_on(self.root_device.type)
        timeout = self._timeout or timedelta(minutes=30)
        place = (dist.get_rank(), dist.get_world_size()) if self.world_size > 1 else (0, 1)
        ranks = self._ranks = Ranks(*place, timeout, self._options.tensor_parallel)
        self._run.enter_context(ranks.watching_for_failure())
        self._splits = Splits(ranks.tensor, self.root_device)
        self._ranks_in_step = self._is_first_training_step = True
        self._begin_run(self._options.zero)
        self._run.enter_context(same_checkpoint(self._module.trainer, ranks, self._scratch, self._notices))

    def _begin_run(self, settings: ZeroSettings) -> None:
        """A memory budget calls it again with what it has chosen, before anything is loaded or partitioned."""
        ranks, splits, device = self._ranks, self._splits, self.root_device
        assert ranks and splits
        if self._zero:
            self._zero.zero.settings = settings
        elif settings.stage == 3 or (settings.stage and self._is_fitting):
            with importing("ZeRO and offload"), environment(DS_ACCELERATOR=device.type):
                from lightning_memopt.trainer.zero_run import ZeroRun

            if ranks.size == 1:
                self._run.enter_context(one_process_group(device, self._process_group_backend))
            self._zero = ZeroRun(settings, self._module, ranks, splits, device, self._notices, self._scratch)
            self._zero.zero.open()
        self._checkpoints.begin_run(
            self._module.trainer, ranks, self._zero, splits, self._scratch, fitting=self._is_fitting
        )

    def _begin_budgeting(self) -> None:
        if self._ranks and self._options.memory_budget and self._is_fitting and not self._budgeting:
            from lightning_memopt.trainer.budget import Budgeting

            lightning.require(lightning.PLANNER, self._module.trainer)
            self._budgeting = Budgeting(self._module.trainer, self._options, self._ranks, self._notices)
            self._begin_run(self._budgeting.choose_zero())

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        """Within this context the model neither runs on the engine nor gathers weights."""
        with (
            self._blocks.suspended() if self._blocks else nullcontext(),
            self._zero.zero.hooks_off() if self._zero and self._zero.zero.settings.stage == 3 else nullcontext(),
        ):
            yield

    def _current_report(self) -> Report | None:
        report = self._blocks.report() if self._blocks else None
        return self._budgeting.added_to(report) if report and self._budgeting else report

    @property
    def _scratch(self) -> Path:
        """A local folder with room for whole tensors."""
        root = self._module.trainer.default_root_dir
        return self._options.zero.offload_path or (self._options.cache_folder if "://" in root else Path(root))

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self._zero.zero.building(torch.get_default_dtype()) if self._zero else nullcontext():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self._ranks and self._splits
        if self._ranks.tensor.size > 1:
            from lightning_memopt.trainer.tensor_parallel import TensorRun

            plan = self._options.tensor_parallel_plan
            tensor = self._tensor = TensorRun(trainer, plan, self._splits, self._ranks, self._notices)
            self._run.callback(lambda: tensor.close(in_step=self._ranks_in_step))  # after the blocks, which wrap it
        self._begin_budgeting()
        with self._budgeting.setting_up() if self._budgeting else nullcontext():
            chosen = replace(self._options, zero=self._zero.zero.settings) if self._zero else self._options
            stepped_on = chosen.zero.optimizer_device(self.root_device)
            with (
                self._tensor.setting_up(stepped_on, fitting=self._is_fitting) if self._tensor else nullcontext(),
                self._zero.setting_up() if self._zero else nullcontext(),
            ):
                super().setup(trainer)
            with self._ranks.failing_together(), self._zero.true_shapes() if self._zero else nullcontext():
                self._blocks = Blocks(self._module, chosen, self.root_device, self.precision_plugin, self._notices)
            if self._zero:
                self._zero.start(trainer, self._blocks.modules, fitting=self._is_fitting)
        if self._is_fitting and (progress := self._checkpoints.progress):
            self._run.enter_context(progress.following())
            self._run.enter_context(preemption.Preemption(trainer, self._ranks, self._notices).watching())
        self._run.enter_context(self._blocks.installed(self.optimizers))

    def model_to_device(self) -> None:
        if not self._zero or self._zero.zero.settings.stage < 3:
            super().model_to_device()
        else:
            lightning.move_all_but_parameters(self._module, self.root_device)

    def configure_ddp(self) -> None:
        assert self._ranks
        if self._ranks.data.size > 1 and not self._zero:
            with attributes(self, _ddp_kwargs={"process_group": self._ranks.data.process_group} | self._ddp_kwargs):
                super().configure_ddp()

    def setup_optimizers(self, trainer: Trainer) -> None:
        with self._zero.true_shapes() if self._zero else nullcontext():
            super().setup_optimizers(trainer)

    def setup_precision_plugin(self) -> None:
        # This wraps each optimizer anew. A dropped wrapper would run `__del__`, and crash DeepSpeedCPUAdam.
        self._dropped_wrappers = self._lightning_optimizers
        super().setup_precision_plugin()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._ranks_in_step = self.world_size == 1
        if self._ranks and isinstance(exception, Exception):
            cause = self._ranks.report_failure(exception)
            self._ranks_in_step = cause is None
            if cause is not None:
                self._run.callback(dist.destroy_process_group)
            if cause is not None and cause is not exception:
                lightning.abandon(self._module.trainer)
                raise cause from None

    def teardown(self) -> None:
        zero = self._zero
        if self._checkpoints.progress:
            self._checkpoints.progress.end()
        self._report = self._current_report() or self._report
        self._zero = self._tensor = self._ranks = self._blocks = self._budgeting = None
        with self._run:
            if zero:
                zero.close(in_step=self._ranks_in_step)
        super().teardown()

    # Data

    def process_dataloader(self, dataloader: object) -> object:
        if self._tensor:
            self._tensor.prepare_loader(dataloader)
        if self._is_fitting and isinstance(dataloader, DataLoader):
            trainer = self._module.trainer
            if dataloader.num_workers:
                self._run.enter_context(preemption.shielding_workers(trainer, dataloader))
            if trainer.training and self.world_size == 1:
                self._run.enter_context(sampling.recording_order(dataloader, lambda: trainer.training))
        return dataloader

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return super().batch_to_device(self._tensor.same_batch(batch) if self._tensor else batch, *args, **kwargs)

    # Steps

    @contextmanager
    def _step(self, kind: StepKind) -> Iterator[None]:
        assert self._blocks
        with self._blocks.step(kind), self._tensor.step() if self._tensor else nullcontext():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._blocks and self._ranks
        step = partial(super().training_step, *args, **kwargs)
        if self._budgeting:
            stepped = self._zero.zero.stepped_optimizers if self._zero else self.optimizers
            if plan := self._budgeting.before_step(args[0], stepped, self._suspended, self._blocks.not_replayable):
                self._blocks.follow(plan)
            self._blocks.limit_heap.ceiling = self._budgeting.heap_ceiling
        with self._step("training"):
            if self._zero:
                self._sync_buffers(again=not self._is_accumulating)
            output = self._zero.zero.training_step(step) if self._zero else step()
        if self._is_first_training_step:
            self._is_first_training_step = False
            self._blocks.review_first_training_step(self._ranks.data.size)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(partial(super().predict_step, *args, **kwargs))

    def _evaluation_step(self, step: Callable[[], Any]) -> Any:
        with self._step("prediction" if self._module.trainer.predicting else "evaluation"):
            if not self._zero:
                return step()
            self._sync_buffers(again=False)
            return self._zero.zero.evaluation_step(step)

    def _sync_buffers(self, *, again: bool) -> None:
        if self._zero and self._ddp_kwargs.get("broadcast_buffers", True):
            self._zero.zero.sync_buffers(again=again)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self._is_accumulating = True
        try:
            with super().block_backward_sync() if self.world_size > 1 else nullcontext():
                yield
        finally:
            self._is_accumulating = False

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if self._zero and self._zero.step:
            self._zero.step.before_backward(closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if self._tensor:
            self._tensor.after_backward()
        if self._blocks:
            self._blocks.after_backward()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._zero and self._zero.step:
            return self._zero.step(optimizer, closure, **kwargs)
        if self._tensor:
            closure = self._tensor.overflowing_together(optimizer, closure)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    # Collectives

    @property
    def _data_group(self) -> dist.ProcessGroup | None:
        return self._checkpoints.ranks.data.process_group if self._checkpoints.has_run else None

    def _before_collective(self) -> None:
        if self._zero:
            self._zero.zero.pause_evaluation()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._checkpoints.state_dict() if self._checkpoints.has_run else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._checkpoints.optimizer_state(optimizer) or super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._checkpoints.has_run:
            self._checkpoints.save(checkpoint, filepath, storage_options)
        else:  # the parent of spawned processes
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._checkpoints.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not self._checkpoints.has_run:  # someone restores by hand
            return lightning.load_with_plugin(self.checkpoint_io, checkpoint_path, weights_only)
        if self._options.tensor_parallel == 1:  # else the layers must be split first
            self._begin_budgeting()  # under ZeRO a rank loads only its share
        return self._checkpoints.load(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load = self._checkpoints.load_weights if self._checkpoints.has_run else super().load_model_state_dict
        load(checkpoint, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        load = self._checkpoints.load_optimizers if self._checkpoints.has_run else super().load_optimizer_state_dict
        load(checkpoint)

    def on_train_start(self) -> None:
        assert self._checkpoints.progress
        self._checkpoints.progress.restore_random_streams()
