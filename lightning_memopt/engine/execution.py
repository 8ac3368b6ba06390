"""Runs a region on PyTorch's own memory."""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from lightning_memopt.engine.lowering import Port, lower
from lightning_memopt.engine.onnx_graph import ONNX_TYPES
from lightning_memopt.engine.regions import Region, as_module
from lightning_memopt.engine.runtime import Runtime

# Runtimes before 1.20 take only NumPy types. NumPy has no bfloat16, which those runtimes cannot bind at all.
_BINDING_TYPES: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.float16: np.float16,
    torch.bfloat16: ONNX_TYPES[torch.bfloat16],
    torch.int64: np.int64,
    torch.bool: np.bool_,
}
_ANY_BYTES: Any = ctypes.c_char * (1 << 46)
_SIZES_KEPT = 256

Sizes = tuple[Any, ...]  # for each argument, a tensor's shape or the number itself


def compile_region(region: Region, runtime: Runtime) -> Callable[..., list[Tensor]]:
    runner = (HostRunner if runtime.device.type == "cpu" else BindingRunner)(region, runtime)

    def onnx_region(*arguments: Any) -> list[Tensor]:  # a graph calls it by this name
        return runner.run(arguments)

    return onnx_region


class _Runner(ABC):
    def __init__(self, region: Region, runtime: Runtime) -> None:
        self._region, self._runtime = region, runtime
        self._lowered = lower(region.nodes, region.inputs, region.outputs)
        self._key = runtime.export(self._lowered.model)
        self._in_pytorch = as_module(region).forward
        self._numbers = functools.lru_cache(_SIZES_KEPT)(self._find_numbers)

    def run(self, arguments: tuple[Any, ...]) -> list[Tensor]:
        sizes = tuple([value.shape if isinstance(value, Tensor) else value for value in arguments])
        if (numbers := self._numbers(sizes)) is None:
            return self._in_pytorch(*arguments)
        ports = self._lowered.inputs.items()
        inputs = {port.name: _fitted(arguments[position], port) for position, port in ports}
        return self._run(inputs, numbers, sizes)

    @abstractmethod
    def _run(self, inputs: dict[str, Tensor], numbers: dict[str, np.ndarray], sizes: Sizes) -> list[Tensor]: ...

    def _find_numbers(self, sizes: Sizes) -> dict[str, np.ndarray] | None:
        """The inputs that follow from the sizes. None if there is no memory to bind, and nothing to compute."""
        if self._has_empty_tensor(sizes):
            return None
        known = dict(zip(self._region.inputs, sizes, strict=True))
        return {
            name: np.array(fx.map_arg(source, known.__getitem__), dtype=numpy_type)
            for name, (source, numpy_type) in self._lowered.host_inputs.items()
        }

    def _has_empty_tensor(self, sizes: Sizes) -> bool:
        return any(isinstance(size, torch.Size) and 0 in size for size in sizes)


class HostRunner(_Runner):
    """Results lie in the runtime's arena: PyTorch does not cache host memory, and would fault in each page."""

    def __init__(self, region: Region, runtime: Runtime) -> None:
        super().__init__(region, runtime)
        self._output_names = [port.name for port in self._lowered.outputs]

    def _run(self, inputs: dict[str, Tensor], numbers: dict[str, np.ndarray], sizes: Sizes) -> list[Tensor]:
        feeds = {name: _as_array(tensor) for name, tensor in inputs.items()}
        arrays = self._runtime.run(self._key, self._output_names, feeds | numbers)
        return [
            torch.from_numpy(array.transpose(port.inverse) if port.order else array)
            for array, port in zip(arrays, self._lowered.outputs, strict=True)
        ]


class BindingRunner(_Runner):
    """The runtime writes its results into tensors that PyTorch has allocated, through I/O binding."""

    def __init__(self, region: Region, runtime: Runtime) -> None:
        super().__init__(region, runtime)
        self._dtypes = [getattr(node.meta["val"], "dtype", None) for node in region.inputs]
        self._output_shapes = functools.lru_cache(_SIZES_KEPT)(self._find_output_shapes)

    def _run(self, inputs: dict[str, Tensor], numbers: dict[str, np.ndarray], sizes: Sizes) -> list[Tensor]:
        ports, device = self._lowered.outputs, self._runtime.device
        results = [
            torch.empty_permuted(shape, port.order or [*range(len(shape))], dtype=port.dtype, device=device)
            for port, shape in zip(ports, self._output_shapes(sizes), strict=True)
        ]

        def bind(binding: Any) -> None:
            for name, tensor in inputs.items():
                binding.bind_input(name, *bound_as(tensor))
            for name, array in numbers.items():
                binding.bind_cpu_input(name, array)
            for port, result in zip(ports, results, strict=True):
                binding.bind_output(port.name, *bound_as(_stored(result, port)))

        self._runtime.run_bound(self._key, bind)
        return results

    def _find_output_shapes(self, sizes: Sizes) -> Sizes:
        examples = [
            size if dtype is None else torch.empty(size, dtype=dtype, device="meta")
            for size, dtype in zip(sizes, self._dtypes, strict=True)
        ]
        return tuple(output.shape for output in self._in_pytorch(*examples))

    def _has_empty_tensor(self, sizes: Sizes) -> bool:
        return super()._has_empty_tensor(sizes + self._output_shapes(sizes))


def _stored(tensor: Tensor, port: Port) -> Tensor:
    return tensor.permute(port.order) if port.order else tensor


def _fitted(tensor: Tensor, port: Port) -> Tensor:
    """Dynamo traces a draw from Python's `random` in the default dtype, and passes it in float64."""
    return _stored(tensor if tensor.dtype == port.dtype else tensor.to(port.dtype), port).contiguous()


def bound_as(tensor: Tensor) -> tuple[Any, ...]:
    """Returns the arguments that bind a contiguous tensor as an input or an output."""
    return tensor.device.type, tensor.device.index or 0, _BINDING_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr()


def _as_array(tensor: Tensor) -> np.ndarray:
    """Valid while `tensor` lives. `Tensor.numpy` would forbid, for good, resizing the storage of a user's weight."""
    return np.ndarray(tensor.shape, _BINDING_TYPES[tensor.dtype], _ANY_BYTES.from_address(tensor.data_ptr()))
