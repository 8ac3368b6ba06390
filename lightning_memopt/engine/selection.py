"""Builds an engine's backend, and imports only what that one needs."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from lightning_memopt._compat import importing
from lightning_memopt.engine.backends import EngineBackend, InductorBackend
from lightning_memopt.errors import Notices


def backend_for(engine: str, device: torch.device, cache_folder: Callable[[], Path], notices: Notices) -> EngineBackend:
    if engine == "inductor":
        return InductorBackend()
    with importing('engine="ort"'):
        from lightning_memopt.engine.onnx_backend import OnnxRuntimeBackend
    profile_dir = os.environ.get("MEMOPT_ORT_PROFILE_DIR")
    return OnnxRuntimeBackend(device, cache_folder(), notices, Path(profile_dir) if profile_dir else None)
