"""Chooses the backend, once for a run."""

from lightning_memopt._compat.torch import SHARDING
from lightning_memopt.device import device_of
from lightning_memopt.parallel.zero.interface import Backend, Job
from lightning_memopt.parallel.zero.settings import ZeroSettings

DEFAULT = "it is the default"


def choose(settings: ZeroSettings, precision: str) -> tuple[str, str]:
    """Takes the user's settings, before a budget has added to them. Returns a backend's name, and the reason."""
    if settings.backend:
        return settings.backend, f'zero_backend="{settings.backend}"'
    if settings.user_config is not None:
        return "deepspeed", "a `deepspeed_config` is given"
    if settings.stage and precision == "bf16-true":
        return "deepspeed", "it keeps float32 master weights under bf16-true"
    return "torch", DEFAULT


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
