"""Runs a region on PyTorch's own memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from lightning_memopt.engine.lowering import lower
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


@dataclass(frozen=True)
class _Plan:
    """What follows from the sizes of one call."""

    output_shapes: list[list[int]]
    host_inputs: dict[str, np.ndarray]
    has_empty_tensor: bool


def compile_region(region: Region, runtime: Runtime) -> Callable[..., list[Tensor]]:
    lowered = lower(region.nodes, region.inputs, region.outputs)
    key = runtime.export(lowered.model)
    in_pytorch = as_module(region)
    dtypes = [getattr(node.meta["val"], "dtype", None) for node in region.inputs]
    device = runtime.device
    place = (device.type, device.index or 0)

    @functools.lru_cache(maxsize=1024)
    def plan_for(sizes: tuple[Any, ...]) -> _Plan:
        examples = [
            size if dtype is None else torch.empty(size, dtype=dtype, device="meta")
            for size, dtype in zip(sizes, dtypes, strict=True)
        ]
        outputs = in_pytorch.forward(*examples)
        numbers = dict(zip(region.inputs, sizes, strict=True))
        return _Plan(
            [
                [output.shape[axis] for axis in port.order or range(output.ndim)]
                for output, port in zip(outputs, lowered.outputs, strict=True)
            ],
            {
                name: np.array(fx.map_arg(source, numbers.__getitem__), dtype=numpy_type)
                for name, (source, numpy_type) in lowered.host_inputs.items()
            },
            any(isinstance(value, Tensor) and value.numel() == 0 for value in (*examples, *outputs)),
        )

    def onnx_region(*arguments: Any) -> list[Tensor]:
        plan = plan_for(tuple(value.shape if isinstance(value, Tensor) else value for value in arguments))
        if plan.has_empty_tensor:  # there is no memory to bind, and nothing to compute
            return in_pytorch.forward(*arguments)
        session = runtime.session(key)
        binding = session.io_binding()
        bound = []  # the runtime holds only addresses
        for position, port in lowered.inputs.items():
            tensor = arguments[position]
            tensor = (tensor.permute(port.order) if port.order else tensor).contiguous()
            binding.bind_input(port.name, *place, _BINDING_TYPES[port.dtype], tensor.shape, tensor.data_ptr())
            bound.append(tensor)
        for name, array in plan.host_inputs.items():
            binding.bind_cpu_input(name, array)
        results = []
        for port, shape in zip(lowered.outputs, plan.output_shapes, strict=True):
            if port.order:
                result = torch.empty_permuted(
                    [shape[axis] for axis in port.inverse], port.order, dtype=port.dtype, device=device
                )
            else:
                result = torch.empty(shape, dtype=port.dtype, device=device)
            binding.bind_output(port.name, *place, _BINDING_TYPES[port.dtype], shape, result.data_ptr())
            results.append(result)
        runtime.run(session, binding)
        return results

    return onnx_region
