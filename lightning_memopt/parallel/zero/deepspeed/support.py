"""Says what stands in the way of DeepSpeed, and imports it only if nothing else does."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat.ddp import ignored_by_ddp
from lightning_memopt._compat.scoped import environment
from lightning_memopt.errors import ConfigurationError, DependencyError, first_line, listed
from lightning_memopt.optim.probe import why_not_elementwise
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

_NOT_INSTALLED = "DeepSpeed is not installed (`pip install deepspeed`)"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CALLBACKS = {
    "BaseFinetuning": "unfreezes weights during `fit`",
    "ModelPruning": "replaces parameters during `fit`",
    "StochasticWeightAveraging": "takes over the optimizer",
}


def trainable(group: Mapping[str, Any]) -> list[nn.Parameter]:
    return [weight for weight in group["params"] if weight.requires_grad and weight.numel()]


def unsupported(
    model: nn.Module, training: Training, optimizers: Sequence[Optimizer] | None, stepped_on: torch.device
) -> str | None:
    """Returns why DeepSpeed cannot run it. `optimizers` is None until the model is built."""
    if training.precision == "64-true":
        return "DeepSpeed cannot hold float64 weights"
    own = ignored_by_ddp(model).tensors if dist.is_initialized() and dist.get_world_size() > 1 else ()
    if names := [name for name, weight in model.named_parameters() if weight in own]:
        return f"DeepSpeed cannot leave {listed(names)} to each rank, as `_ddp_params_and_buffers_to_ignore` asks"
    if not training.is_fitting:
        return None
    if len(optimizers or ()) > 1:
        return "DeepSpeed cannot train with several optimizers"
    if training.is_manual:
        return "DeepSpeed cannot train with manual optimization"
    for kind in sorted(training.callbacks & _CALLBACKS.keys()):
        return f"DeepSpeed cannot run {kind} or its subclasses, which {_CALLBACKS[kind]}"
    return None if optimizers is None else _unsupported_optimizer(model, optimizers, stepped_on)


def _unsupported_optimizer(model: nn.Module, optimizers: Sequence[Optimizer], stepped_on: torch.device) -> str | None:
    weights = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in trainable(group)]
    if not weights:
        return "DeepSpeed needs an optimizer with a trainable weight"
    if not set(weights) <= set(model.parameters()):
        return "DeepSpeed trains only parameters that are registered on the LightningModule"
    if len(dtypes := {weight.dtype for weight in weights}) > 1 or weights[0].dtype not in _DTYPES:
        return f"DeepSpeed trains weights that are all float32, bfloat16 or float16, not {sorted(map(str, dtypes))}"
    if sparse := [name for name, module in model.named_modules() if getattr(module, "sparse", None) is True]:
        return f"DeepSpeed cannot reduce the sparse gradients of {listed(sparse)}"
    return why_not_elementwise(optimizers[0], stepped_on, "DeepSpeed")


def require(settings: ZeroSettings, job: Job, optimizers: Sequence[Optimizer] | None) -> None:
    """Raises the same error on all ranks, if any has an obstacle."""
    reason = unsupported(job.model, job.training, optimizers, settings.optimizer_device(job.device))
    own = ConfigurationError(reason) if reason else _unavailable(settings, job.device)
    if obstacle := next(filter(None, job.ranks.gather(own)), None):
        raise type(obstacle)(f'{obstacle}. Set zero_backend="torch".')


def missing() -> str | None:
    """Tells without importing it."""
    try:
        return None if importlib.util.find_spec("deepspeed") else _NOT_INSTALLED
    except ValueError:  # it is blocked in `sys.modules`
        return _NOT_INSTALLED


def _unavailable(settings: ZeroSettings, device: torch.device) -> Exception | None:
    """Returns what keeps the installed DeepSpeed from running."""
    if missing():
        return DependencyError(_NOT_INSTALLED)
    try:
        with environment(DS_ACCELERATOR=device.type):
            compat = importlib.import_module("lightning_memopt._compat.deepspeed")
        compat.require(settings.stage)
    except DependencyError as error:
        return error
    except Exception as error:
        return DependencyError(f"DeepSpeed does not import ({first_line(error)})")
    if (accelerator := compat.accelerator_name()) != device.type:
        return ConfigurationError(
            f"DeepSpeed was imported for {accelerator}, and the Trainer runs on {device.type} "
            f"(set DS_ACCELERATOR={device.type} before importing it)"
        )
    if settings.offload and settings.offload_path:
        try:
            compat.load_disk_operator()
        except Exception as error:
            return ConfigurationError(
                "DeepSpeed's file operator, which is compiled on first use, did not build. It needs libaio and a C++ "
                f"compiler (Debian: `apt-get install libaio-dev g++`). DeepSpeed said: {first_line(error)}"
            )
    return None
