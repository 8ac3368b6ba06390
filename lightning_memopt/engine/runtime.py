"""ONNX Runtime sessions for one device."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto

from lightning_memopt._compat.libc import dismiss_openmp_threads
from lightning_memopt._compat.torch import allows_tf32
from lightning_memopt.device import Accelerator
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.onnx_graph import OnnxGraph
from lightning_memopt.errors import EngineError, first_line

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# By default a tensor may get a free chunk of twice its size, and the arena grows by up to 1 GiB at once. Tensors wander
# over all of it, so sooner or later all of it is resident.
_ARENA = {"max_dead_bytes_per_chunk": 4096, "max_power_of_two_extend_bytes": 1 << 25}
_MATRIX_PRODUCTS = ("Gemm", "MatMul", "FusedMatMul")


class _Conditions(NamedTuple):
    """Holds the settings of PyTorch that a session follows, and cannot change once it is open."""

    threads: int = 1
    stream: int = 0
    is_deterministic: bool = False
    uses_tf32: bool = False


class Runtime:
    def __init__(self, device: torch.device, cache: GraphCache, profile_dir: Path | None = None) -> None:
        self.device = device
        self.exports = 0
        self.cache_hits = 0
        self._ort = _import_runtime(device)
        self.build = f"{self._ort.__version__} {self._ort.get_build_info()} {device.type}"
        self._cache = cache
        self._profile_dir = profile_dir
        self._sessions: dict[tuple[str, _Conditions], Any] = {}
        self._bindings: dict[Any, Any] = {}  # by session
        self._optimized: dict[str, bytes] = {}
        self._products: dict[str, tuple[bool, bool]] = {}  # whether a graph has matrix products, and convolutions
        try:
            _share_one_arena(self._ort, device)
            self._trivial_session = self._open(_trivial_model(), self._options(threads=1))
        except Exception as error:  # or else every operator would seem to lack a kernel
            built_for = f" It must be built for the CUDA of PyTorch, {torch.version.cuda}." * (device.type == "cuda")
            raise EngineError(
                f'engine="ort" cannot run on {device.type}: {_PROVIDERS[device.type]} is installed but did not start '
                f'({first_line(error)}).{built_for} Install another build of it, or set engine="torch".'
            ) from error

    def has_kernels(self, model: ModelProto) -> bool:
        try:
            self._open(model.SerializeToString(), self._options(threads=1))
        except Exception:  # the runtime's errors share no base class
            return False
        return True

    def export(self, model: ModelProto) -> str:
        """Has the runtime optimize a model, unless the cache holds the result. Returns the key for `session`."""
        source = model.SerializeToString(deterministic=True)
        key = hashlib.sha256(self.build.encode() + source).hexdigest()
        if key in self._optimized:
            return key
        if optimized := self._cache.get(key):
            self.cache_hits += 1
        else:
            optimized = self._optimize(source)
            self._cache.put(key, optimized)
            self.exports += 1
        self._optimized[key] = optimized
        kinds = {node.op_type for node in model.graph.node}
        self._products[key] = not kinds.isdisjoint(_MATRIX_PRODUCTS), "Conv" in kinds
        return key

    def session(self, key: str) -> Any:
        """There is one for each set of conditions that the graph is run under, such as PyTorch's current stream."""
        slot = (key, conditions := self._conditions(key))
        if slot not in self._sessions:
            options = self._options(conditions.threads)
            options.use_deterministic_compute = conditions.is_deterministic
            if self._profile_dir:
                options.enable_profiling = True
                options.profile_file_prefix = str(self._profile_dir / key)
            self._sessions[slot] = self._open(self._optimized[key], options, conditions)
        return self._sessions[slot]

    def _conditions(self, key: str) -> _Conditions:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        if self.device.type == "cpu":
            return _Conditions(torch.get_num_threads(), 0, is_deterministic)
        # The runtime has one switch for both kinds of product, so every kind in the graph must allow it.
        uses_tf32 = all(allows for allows, has in zip(allows_tf32(), self._products[key], strict=True) if has)
        stream = Accelerator(self.device).stream_handle()
        return _Conditions(1, stream, is_deterministic or torch.backends.cudnn.deterministic, uses_tf32)

    def run(self, key: str, outputs: list[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        self._take_cores()
        return self.session(key).run(outputs, inputs)

    def _take_cores(self) -> None:
        if self.device.type == "cpu" and torch.get_num_threads() > 1:
            dismiss_openmp_threads()

    def run_bound(self, key: str, bind: Callable[[Any], None]) -> None:
        """`bind` gets the session's one I/O binding, and must set all of its inputs and outputs."""
        session = self.session(key)
        if session not in self._bindings:
            self._bindings[session] = session.io_binding()
        bind(self._bindings[session])
        self._take_cores()
        session.run_with_iobinding(self._bindings[session], self._run_options)

    def trim(self) -> None:
        """Returns the unused parts of the arena to the system. An arena shrinks only at the end of a run."""
        if self._sessions:
            options = self._ort.RunOptions()
            arena = "cpu:0" if self.device.type == "cpu" else f"gpu:{self.device.index or 0}"
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
            self._trivial_session.run(None, {"x": np.zeros((), np.float32)}, options)

    def close(self) -> None:
        """Ends the sessions and their threads. A graph that is called again opens a new one."""
        if self._profile_dir:
            for session in self._sessions.values():
                session.end_profiling()
        self.trim()
        self._bindings.clear()
        self._sessions.clear()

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

    def _open(self, model: bytes, options: Any, conditions: _Conditions = _Conditions()) -> Any:  # noqa: B008
        provider = _PROVIDERS[self.device.type]
        settings = {}
        if self.device.type == "cuda":
            settings = {
                "device_id": str(self.device.index or 0),
                "has_user_compute_stream": "1",
                "user_compute_stream": str(conditions.stream or 1),  # 0 would mean "none"; 1 is cudaStreamLegacy
                "use_tf32": str(int(conditions.uses_tf32)),
                "cudnn_conv_algo_search": "EXHAUSTIVE" if torch.backends.cudnn.benchmark else "HEURISTIC",
            }
        session = self._ort.InferenceSession(model, options, providers=[(provider, settings)], enable_fallback=False)
        session.disable_fallback()
        if session.get_providers()[0] != provider:
            raise EngineError("the runtime fell back to the CPU")
        return session


def _trivial_model() -> bytes:
    graph = OnnxGraph()
    graph.output("y", -graph.input("x", torch.float32, []), [])
    return graph.model().SerializeToString()


@functools.cache
def _share_one_arena(ort: ModuleType, device: torch.device) -> None:
    """Intermediates reuse pages instead of faulting in fresh ones. Only sessions that ask for this arena use it."""
    arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    with suppress(RuntimeError):  # the user has registered one already
        if device.type == "cpu":
            ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", arena, 0, default), ort.OrtArenaCfg(_ARENA))
        else:
            memory = ort.OrtMemoryInfo("Cuda", arena, device.index or 0, default)
            exact_growth = ort.OrtArenaCfg({"arena_extend_strategy": 1})
            ort.create_and_register_allocator_v2(_PROVIDERS["cuda"], memory, {}, exact_growth)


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
