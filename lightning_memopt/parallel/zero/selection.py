"""Chooses the backend, once for a run."""

from lightning_memopt._compat.torch import SHARDING
from lightning_memopt.device import device_of
from lightning_memopt.parallel.zero.interface import Backend, Job
from lightning_memopt.parallel.zero.settings import ZeroSettings

DEFAULT = "it is the default"


def choose(settings: ZeroSettings, precision: str, tensor_parallel: int) -> tuple[str, str]:
    """Takes the user's settings, before a budget has added to them. Returns a backend's name, and the reason."""
    if settings.backend:
        return settings.backend, f'zero_backend="{settings.backend}"'
    if settings.user_config is not None:
        return "deepspeed", "a `deepspeed_config` is given"
    if need := needs_torch(settings, tensor_parallel):
        return "torch", f"DeepSpeed cannot run {need}"
    if settings.stage and precision == "bf16-true":
        return "deepspeed", "it keeps float32 master weights under bf16-true"
    return "torch", DEFAULT


def needs_torch(settings: ZeroSettings, tensor_parallel: int) -> str | None:
    """Returns the options that only the PyTorch backend combines, if there are any."""
    if settings.group_size:
        return f"zero_group_size={settings.group_size!r}"
    is_combined = tensor_parallel > 1 and settings.stage > 1
    return f"tensor_parallel={tensor_parallel} with zero_stage={settings.stage}" if is_combined else None


def build(settings: ZeroSettings, job: Job) -> Backend:
    """Imports only the one that it builds."""
    SHARDING.require()
    if settings.backend == "deepspeed":
        from lightning_memopt.parallel.zero.deepspeed.backend import DeepSpeedBackend

        return DeepSpeedBackend(settings, job)
    from lightning_memopt.parallel.zero.torch.backend import TorchBackend
    from lightning_memopt.parallel.zero.torch.mapped import MappedBackend
    from lightning_memopt.parallel.zero.torch.offload import OffloadBackend

    is_mapped = settings.offload_path and device_of(job.device).is_host and job.ranks.size == 1
    return (TorchBackend if not settings.offload else MappedBackend if is_mapped else OffloadBackend)(settings, job)
