"""Runs a region on PyTorch's own memory."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Plan:
    """What follows from the sizes of one call."""

    host_inputs: dict[str, np.ndarray]
    has_empty_tensor: bool
    output_shapes: list[torch.Size]  # only off the CPU


def compile_region(region: Region, runtime: Runtime) -> Callable[..., list[Tensor]]:
    lowered = lower(region.nodes, region.inputs, region.outputs)
    key = runtime.export(lowered.model)
    in_pytorch = as_module(region)
    dtypes = [getattr(node.meta["val"], "dtype", None) for node in region.inputs]
    output_names = [port.name for port in lowered.outputs]
    device = runtime.device

    @functools.lru_cache(maxsize=256)
    def plan_for(sizes: tuple[Any, ...]) -> _Plan:
        examples = [
            size if dtype is None else torch.empty(size, dtype=dtype, device="meta")
            for size, dtype in zip(sizes, dtypes, strict=True)
        ]
        outputs = [] if device.type == "cpu" else in_pytorch.forward(*examples)
        numbers = dict(zip(region.inputs, sizes, strict=True))
        return _Plan(
            {
                name: np.array(fx.map_arg(source, numbers.__getitem__), dtype=numpy_type)
                for name, (source, numpy_type) in lowered.host_inputs.items()
            },
            any(isinstance(value, Tensor) and value.numel() == 0 for value in (*examples, *outputs)),
            [output.shape for output in outputs],
        )

    def onnx_region(*arguments: Any) -> list[Tensor]:
        plan = plan_for(tuple([value.shape if isinstance(value, Tensor) else value for value in arguments]))
        if plan.has_empty_tensor:  # there is no memory to bind, and nothing to compute
            return in_pytorch.forward(*arguments)
        inputs = [(port, _stored(arguments[position], port).contiguous()) for position, port in lowered.inputs.items()]
        return on_host(inputs, plan) if device.type == "cpu" else on_device(inputs, plan)

    def on_host(inputs: list[tuple[Port, Tensor]], plan: _Plan) -> list[Tensor]:
        """Results lie in the runtime's arena: PyTorch does not cache host memory, and would fault in each page."""
        feeds = {port.name: _as_array(tensor) for port, tensor in inputs}
        arrays = runtime.run(key, output_names, feeds | plan.host_inputs)
        return [
            torch.from_numpy(array.transpose(port.inverse) if port.order else array)
            for array, port in zip(arrays, lowered.outputs, strict=True)
        ]

    def on_device(inputs: list[tuple[Port, Tensor]], plan: _Plan) -> list[Tensor]:
        results = [
            torch.empty_permuted(shape, port.order or [*range(len(shape))], dtype=port.dtype, device=device)
            for port, shape in zip(lowered.outputs, plan.output_shapes, strict=True)
        ]
        binding = runtime.session(key).io_binding()
        for port, tensor in inputs:
            binding.bind_input(port.name, *_address(tensor))
        for name, array in plan.host_inputs.items():
            binding.bind_cpu_input(name, array)
        for port, result in zip(lowered.outputs, results, strict=True):
            binding.bind_output(port.name, *_address(_stored(result, port)))
        runtime.run_bound(key, binding)
        return results

    return onnx_region


def _stored(tensor: Tensor, port: Port) -> Tensor:
    return tensor.permute(port.order) if port.order else tensor


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device.type, tensor.device.index or 0, _BINDING_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr()


def _as_array(tensor: Tensor) -> np.ndarray:
    """Valid while `tensor` lives. `Tensor.numpy` would forbid, for good, resizing the storage of a user's weight."""
    return np.ndarray(tensor.shape, _BINDING_TYPES[tensor.dtype], _ANY_BYTES.from_address(tensor.data_ptr()))
