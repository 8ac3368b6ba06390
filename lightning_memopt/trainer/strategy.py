"""The strategy that users pass to the Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt import options
from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.discovery import Selector
from lightning_memopt.device import device_of
from lightning_memopt.device.random import DrawingOn
from lightning_memopt.errors import MemOptError, Notices
from lightning_memopt.loss.logits import explain_native_read
from lightning_memopt.options import PathLike
from lightning_memopt.parallel.zero.interface import Activity
from lightning_memopt.report import Report
from lightning_memopt.trainer import choosing, load
from lightning_memopt.trainer.collectives import DataParallelCollectives
from lightning_memopt.trainer.devices import OnAnyDevices
from lightning_memopt.trainer.run import Run
from lightning_memopt.trainer.save import Saver


class StrategyMixin(DataParallelCollectives, OnAnyDevices):
    """Training with ONNX Runtime, recompute, ZeRO and tensor parallelism. No option changes what is learned.

    Args:
        engine: What runs the forward and backward of the model's blocks. `"auto"` is eager PyTorch, and on a CPU
            ONNX Runtime for the blocks where that proves faster.
        strict: Raise unless the linear layers of every block really run on `engine`, which `"auto"` makes `"ort"`.
        layers: The blocks, as module classes or name globs. By default the repeated ones are found.
        recompute: `"layer"` keeps only each block's inputs for the backward pass, and `"selective"` recomputes the
            cheap operators. By default `ORTMODULE_MEMORY_OPT_LEVEL` decides; else it is off, with advice.
        chunked_loss: A vocabulary projection that feeds cross-entropy is computed in pieces, and never whole.
        zero_stage: Partitions optimizer state (1), also gradients (2), also weights (3). By default the lowest
            that the other options need.
        zero_group_size: Shards within groups of so many data-parallel ranks, or within each `"node"`, and replicates
            across the groups. By default all ranks are one group.
        zero_backend: What runs ZeRO. By default PyTorch does; DeepSpeed with a `deepspeed_config`, or for a stage
            that is set by hand under `bf16-true`.
        offload: Keeps optimizer state, or with `"all"` the weights too, in host memory.
        offload_path: A folder to offload to instead of host memory. Under a budget a CPU's activations may go there.
        tensor_parallel: How many ranks split each layer, as in Megatron. The rest of the parallelism is over data.
        tensor_parallel_plan: Name globs mapped to `"column"`, `"row"`, the sizes of a fused column's parts,
            `"vocabulary"`, `"shared"` or `"divide"`. GPT-2, BART and Hugging Face models with a plan need none.
        memory_budget: The most that the process may take of a device, as `"6GiB"`, `"80%"` or bytes. The strategy
            measures the first step, chooses the fastest plan among the options left unset, and holds the run to it.
        sharded_checkpoints: Each rank writes its own shard into a folder, instead of rank 0 one ordinary file.
        deepspeed_config: Further DeepSpeed settings, as a dict or a JSON file.
        cache_dir: Where ONNX graphs and their timings are cached. By default the platform's user cache.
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
        zero_group_size: int | Literal["node"] | None = None,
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
            zero_group_size=zero_group_size,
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
        self._checkpoints = Saver(sharded=sharded_checkpoints)
        self._current: Run | None = None
        self._report: Report | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_current": None, "_dropped_wrappers": None}

    # Public

    def report(self) -> Report:
        """Tells where each block ran on this rank, in the current or latest run of the Trainer."""
        report = (self._current and self._current.report()) or self._report
        if report is None:
            raise MemOptError("There is nothing to report until the Trainer has run in this process.")
        return report

    def grad_norm(self) -> Tensor:
        """Returns the full gradient's 2-norm, unscaled and before clipping. Call it in `on_before_optimizer_step`."""
        if self._current:
            return self._current.grad_norm()
        weights = self._module.parameters()
        return torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])

    def gathered_weights(self) -> AbstractContextManager[None]:
        """Within this context, which every rank must enter, weights are full and changes to them are kept."""
        return self._current.session.gathered() if self._current else nullcontext()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Holds the size of the data-parallel group, and this rank's place in it."""
        over_all = super().distributed_sampler_kwargs if self.world_size > 1 else {"num_replicas": 1, "rank": 0}
        return {name: value // self._options.tensor_parallel for name, value in over_all.items()}

    # Setting up and tearing down

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _run(self) -> Run:
        assert self._current
        return self._current

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        lightning.launch_through(self, choosing.run_choosing)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._options = self._options.usable_on(self.root_device.type)
        trainer, timeout = self._module.trainer, self._timeout or timedelta(minutes=30)
        self._current = Run(
            trainer, self._options.with_backend(trainer.precision), self._notices, timeout, self._process_group_backend
        )
        self._checkpoints.follow(self._current)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Surrounds `configure_model`, and is a part of `trainer.init_module()`."""
        session = self._current.session if self._current else None
        if session and session.settings.is_in_lockstep:
            spilling = None
        else:
            spilling = self._building(Path(session.job.scratch if session else ".").absolute())
        with (
            super().tensor_init_context(empty_init),
            torch.device("cpu") if spilling else nullcontext(),
            DrawingOn(self.root_device) if spilling and not device_of(self.root_device).is_host else nullcontext(),
            spilling or nullcontext(),
        ):
            yield

    def _building(self, root: Path) -> AbstractContextManager[None] | None:
        """Returns a context that builds a model on files, unless each rank is to hold all of it."""
        processes = len(self.parallel_devices) if self.world_size > 1 and self.parallel_devices else 1
        building = self._options.building(self.root_device, processes, root, self._notices)
        return building.spilling() if building else None

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._current.session.building() if self._current else nullcontext()

    def setup(self, trainer: Trainer) -> None:
        if self._run.is_fitting:
            self._run.hold(self._checkpoints.fitting())
        self._run.set_up(partial(super().setup, trainer))
        if self._run.is_fitting:
            self._checkpoints.prepare_folders()

    def model_to_device(self) -> None:
        if self._current and self._current.session.settings.shards_weights:
            lightning.move_all_but_parameters(self._module, self.root_device)
        else:
            super().model_to_device()

    def configure_ddp(self) -> None:
        data = self._run.ranks.data
        if data.size > 1 and not self._run.session.is_sharded:
            kwargs = {"process_group": data.process_group} | self._ddp_kwargs
            is_apart = self._options.memory_budget and kwargs.get("init_sync", True)
            frozen = lightning.broadcasting_frozen_weights(self._module, kwargs["process_group"]) if is_apart else None
            with attributes(self, _ddp_kwargs=kwargs), frozen or nullcontext():
                super().configure_ddp()

    def setup_precision_plugin(self) -> None:
        # This wraps each optimizer anew. A dropped wrapper would run `__del__`, and crash DeepSpeedCPUAdam.
        self._dropped_wrappers = self._lightning_optimizers
        super().setup_precision_plugin()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        explain_native_read(exception)  # in the backward pass
        if self._current:
            self._current.fail(exception)

    def teardown(self) -> None:
        run, self._current = self._current, None
        if run:
            with run.phase("while the run ended"):
                self._report = run.report() or self._report
                run.close()
        super().teardown()

    # Data

    def process_dataloader(self, dataloader: object) -> object:
        if self._current:
            self._current.prepare_loader(dataloader)
        return dataloader

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return super().batch_to_device(self._current.batch_to_use(batch) if self._current else batch, *args, **kwargs)

    # Steps

    def on_train_start(self) -> None:
        self._run.stream_callbacks()
        self._checkpoints.start()

    def on_train_end(self) -> None:
        self._checkpoints.finish()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._checkpoints.check()
        self._run.begin_batch(batch_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.step("training_step", partial(super().training_step, *args, **kwargs), args)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.step("validation_step", partial(super().validation_step, *args, **kwargs), args)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.step("test_step", partial(super().test_step, *args, **kwargs), args)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.step("predict_step", partial(super().predict_step, *args, **kwargs), args)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._run.accumulating(), super().block_backward_sync() if self.world_size > 1 else nullcontext():
            yield

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        self._run.before_backward()

    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        self._run.session.after_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        return self._run.update(optimizer, closure, partial(super().optimizer_step, optimizer, model=model, **kwargs))

    # Collectives

    @property
    def _data_group(self) -> dist.ProcessGroup | None:
        return self._checkpoints.run.ranks.data.process_group if self._checkpoints.has_run else None

    def _before_collective(self) -> None:
        if self._current:
            self._current.session.backend.serve_all_gathers(Activity.PAUSED)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._checkpoints.state_dict() if self._checkpoints.has_run else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._checkpoints.optimizer_state(optimizer) or super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._checkpoints.has_run:
            with self._current.phase("while a checkpoint was saved") if self._current else nullcontext():
                self._checkpoints.save(checkpoint, filepath, storage_options)
        else:  # the parent of spawned processes
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._checkpoints.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not self._checkpoints.has_run:  # someone restores by hand
            return lightning.load_with_plugin(self.checkpoint_io, checkpoint_path, weights_only)
        self._checkpoints.wait()
        return load.checkpoint(self._checkpoints.run, checkpoint_path, weights_only, self._checkpoints.has_written)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._checkpoints.has_run:
            load.weights(self._checkpoints.run, checkpoint, strict=strict)
        else:
            super().load_model_state_dict(checkpoint, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._checkpoints.has_run:
            load.optimizers(self._checkpoints.run, checkpoint)
        else:
            super().load_optimizer_state_dict(checkpoint)
