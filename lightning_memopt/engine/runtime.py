"""ONNX Runtime sessions for one device."""

import functools
import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from onnx import ModelProto

from lightning_memopt._native import dismiss_openmp_threads
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.onnx_graph import OnnxGraph
from lightning_memopt.errors import EngineError

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# By default a tensor may get a free chunk of twice its size, and the arena grows by up to 1 GiB at once. Tensors wander
# over all of it, so sooner or later all of it is resident.
_ARENA = {"max_dead_bytes_per_chunk": 4096, "max_power_of_two_extend_bytes": 1 << 25}


class Runtime:
    def __init__(self, device: torch.device, cache: GraphCache, profile_dir: Path | None = None) -> None:
        self.device = device
        self.exports = 0
        self.cache_hits = 0
        self._ort = _import_runtime(device)
        _share_one_arena(self._ort)
        self._cache = cache
        self._profile_dir = profile_dir
        self._sessions: dict[tuple[str, int, int], Any] = {}
        self._optimized: dict[str, bytes] = {}

    def has_kernels(self, model: ModelProto) -> bool:
        try:
            self._open(model.SerializeToString(), self._options(threads=1))
        except Exception:  # the runtime's errors share no base class
            return False
        return True

    def export(self, model: ModelProto) -> str:
        """Has the runtime optimize a model, unless the cache holds the result. Returns the key for `session`."""
        source = model.SerializeToString(deterministic=True)
        build = f"{self._ort.__version__} {self._ort.get_build_info()} {self.device.type}"
        key = hashlib.sha256(build.encode() + source).hexdigest()
        if key in self._optimized:
            return key
        if optimized := self._cache.get(key):
            self.cache_hits += 1
        else:
            optimized = self._optimize(source)
            self._cache.put(key, optimized)
            self.exports += 1
        self._optimized[key] = optimized
        return key

    def session(self, key: str) -> Any:
        """There is one for each stream that PyTorch calls us on, and for each number of threads that it may use."""
        slot = (key, self._stream(), torch.get_num_threads())
        if slot not in self._sessions:
            options = self._options(threads=torch.get_num_threads())
            if self._profile_dir:
                options.enable_profiling = True
                options.profile_file_prefix = str(self._profile_dir / key)
            self._sessions[slot] = self._open(self._optimized[key], options)
        return self._sessions[slot]

    def run(self, key: str, outputs: list[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if torch.get_num_threads() > 1:
            dismiss_openmp_threads()  # the runtime needs their cores
        return self.session(key).run(outputs, inputs)

    def run_bound(self, key: str, binding: Any) -> None:
        self.session(key).run_with_iobinding(binding, self._run_options)

    def trim(self) -> None:
        """Returns the unused parts of the arena to the system."""
        if self._sessions and self.device.type == "cpu":
            options = self._ort.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            self._trivial_session.run(None, {"x": np.zeros((), np.float32)}, options)

    def close(self) -> None:
        """Ends the sessions and their threads. A graph that is called again opens a new one."""
        if self._profile_dir:
            for session in self._sessions.values():
                session.end_profiling()
        self.trim()
        self._sessions.clear()

    @functools.cached_property
    def _trivial_session(self) -> Any:
        """An arena shrinks only at the end of a run."""
        graph = OnnxGraph()
        graph.output("y", -graph.input("x", torch.float32, []), [])
        return self._open(graph.model().SerializeToString(), self._options(threads=1))

    @functools.cached_property
    def _run_options(self) -> Any:
        options = self._ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")  # the stream is PyTorch's
        return options

    def _optimize(self, source: bytes) -> bytes:
        options = self._options(threads=1)
        # The level above this one writes graphs that only suit the processor they were made on.
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            self._open(source, options)
            return Path(options.optimized_model_filepath).read_bytes()

    def _options(self, threads: int) -> Any:
        options = self._ort.SessionOptions()
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors arrive as exceptions
        options.enable_mem_pattern = False  # it keeps a plan for every shape
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the cores are PyTorch's between runs
        if self.device.type == "cuda":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return options

    def _open(self, model: bytes, options: Any) -> Any:
        provider = _PROVIDERS[self.device.type]
        settings = {}
        if self.device.type == "cuda":
            settings = {
                "device_id": str(self.device.index or 0),
                "has_user_compute_stream": "1",
                "user_compute_stream": str(self._stream() or 1),  # 0 would mean "none"; 1 is cudaStreamLegacy
                "use_tf32": str(int(torch.get_float32_matmul_precision() != "highest")),
                "arena_extend_strategy": "kSameAsRequested",
            }
        session = self._ort.InferenceSession(model, options, providers=[(provider, settings)])
        session.disable_fallback()
        if session.get_providers()[0] != provider:
            raise _missing(self.device, f"{provider} is installed but did not start")
        return session

    def _stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else 0


@functools.cache
def _share_one_arena(ort: ModuleType) -> None:
    """Intermediates reuse pages instead of faulting in fresh ones. Only sessions that ask for this arena use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # the user has registered one already
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(_ARENA))


def _import_runtime(device: torch.device) -> ModuleType:
    if device.type not in _PROVIDERS:
        raise EngineError(f'engine="ort" runs on CPU and CUDA, not on {device.type}. Set engine="torch".')
    try:
        import onnxruntime
    except ImportError as error:
        raise _missing(device, "ONNX Runtime is not installed") from error
    if _PROVIDERS[device.type] not in onnxruntime.get_available_providers():
        raise _missing(device, f"the installed ONNX Runtime has no {_PROVIDERS[device.type]} (uninstall it first)")
    return onnxruntime


def _missing(device: torch.device, cause: str) -> EngineError:
    return EngineError(
        f'engine="ort" cannot run on {device.type}: {cause}. '
        f'Install the extra `lightning-memopt[{device.type}]`, or set engine="torch".'
    )
