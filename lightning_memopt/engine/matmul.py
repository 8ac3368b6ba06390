"""Runs single matrix products on ONNX Runtime from eager PyTorch, which needs no capture and no compilation.

That pays where the runtime's kernel beats PyTorch's BLAS, as on a Zen 5, whose AVX-512 units MKL leaves unused.
"""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import (
    has_plain_memory,
    is_within_forward_ad,
    is_within_function_transform,
    only_inlined,
)
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.engine.execution import bound_as
from lightning_memopt.engine.onnx_graph import OnnxGraph

if TYPE_CHECKING:
    from lightning_memopt.engine.runtime import Runtime

LEAST_FLOPS = 1 << 26  # for each thread. A smaller product does not repay handing the cores over and back
_PROBE_ROUNDS = 8


class Matmul:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._keys: dict[tuple[bool, ...], str] = {}

    def speedup(self) -> float:
        """Times a product of some milliseconds on both engines, each followed by an operator of PyTorch's."""
        shapes = (256 * torch.get_num_threads(), 1024), (1024, 1024)
        left, right = (torch.ones(shape, dtype=torch.float32, device="cpu") for shape in shapes)

        def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
            start = time.perf_counter()
            multiply(left, right.T).neg_()
            return time.perf_counter() - start

        theirs, ours = zip(*((seconds(torch.mm), seconds(self.multiply)) for _ in range(_PROBE_ROUNDS)), strict=True)
        return min(theirs) / min(ours)

    def is_worth(self, rows: int, weights: int) -> bool:
        return 2 * rows * weights >= LEAST_FLOPS * torch.get_num_threads()

    def takes(self, rows: int, right: Tensor, *others: Tensor | None) -> bool:
        """Returns whether a product of so many rows with `right` suits the runtime."""
        return _are_plain(right, *others) and self.is_worth(rows, right.numel())

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Returns `left @ right + bias`, without a gradient. `out` must be contiguous."""
        kind = (_is_transposed(left), _is_transposed(right), bias is not None)
        if kind not in self._keys:
            self._keys[kind] = self._runtime.export(_model(*kind))
        operands = {"left": left.T if kind[0] else left, "right": right.T if kind[1] else right, "bias": bias}
        stored = {name: each.resolve_neg().contiguous() for name, each in operands.items() if each is not None}
        result = left.new_empty(len(left), right.shape[1]) if out is None else out

        def bind(binding: Any) -> None:
            for name, tensor in stored.items():
                binding.bind_input(name, *bound_as(tensor))
            binding.bind_output("result", *bound_as(result))

        self._runtime.run_bound(self._keys[kind], bind)
        return result

    def routing(self, forward: Callable[..., Any], on_use: Callable[[], None]) -> Callable[..., Any]:
        """Returns `forward` with its linear layers on the runtime, in both directions."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with _LinearLayers(self, on_use):
                return forward(*args, **kwargs)

        return call


def _are_plain(*tensors: Any) -> bool:
    return all(
        each is None or (has_plain_memory(each) and each.is_cpu and each.dtype == torch.float32) for each in tensors
    )


def _is_transposed(matrix: Tensor) -> bool:
    return not matrix.is_contiguous() and matrix.T.is_contiguous()


def _model(is_left_transposed: bool, is_right_transposed: bool, has_bias: bool) -> Any:
    """It needs no memory beyond its operands, so a budget's plan holds with it as without."""
    graph = OnnxGraph()
    shapes = {"left": ["a", "b"], "right": ["c", "d"]} | ({"bias": ["columns"]} if has_bias else {})
    operands = [graph.input(name, torch.float32, shape) for name, shape in shapes.items()]
    result = graph.op("Gemm", *operands, transA=int(is_left_transposed), transB=int(is_right_transposed))
    graph.output("result", result, ["rows", "columns"])
    return graph.model()


class _LinearLayers(TorchFunctionMode):
    """Takes over `F.linear`, and `torch.addmm` as GPT-2 calls it."""

    def __init__(self, products: Matmul, on_use: Callable[[], None]) -> None:
        super().__init__()
        self._products, self._on_use = products, on_use

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_product = (function is F.linear or function is torch.addmm) and not kwargs
        if is_product and not torch.compiler.is_compiling() and _are_plain(*args) and _is_training():
            if function is F.linear and args[1].ndim == 2 and self._takes(args[0], args[1].T, *args[2:]):
                left, bias = args[0].flatten(0, -2), args[2] if args[2:] else None
                return self._multiply(left, args[1].T, bias).unflatten(0, args[0].shape[:-1])
            if function is torch.addmm and args[1].ndim == args[2].ndim == 2 and self._takes(args[1], args[2], args[0]):
                return self._multiply(args[1], args[2], args[0])
        return function(*args, **kwargs or {})

    def _multiply(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        self._on_use()
        return _Product.apply(self._products, left, right, bias)

    def _takes(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> bool:
        return (
            left.ndim >= 2
            and left.shape[-1] == len(right)
            and (bias is None or bias.shape == right.shape[1:])
            and self._products.is_worth(left.shape[:-1].numel(), right.numel())
        )


def _is_training() -> bool:
    """The replay of the model's own checkpoint would come outside the mode, and must compute the same."""
    return (
        torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and not (is_within_checkpoint() or is_within_function_transform() or is_within_forward_ad())
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Matmul, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matmul, ctx.is_right_transposed = products, _is_transposed(right)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(left if ctx.needs_input_grad[2] else None, right if ctx.needs_input_grad[1] else None)
        return products.multiply(left, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        left, right = ctx.saved_tensors
        # PyTorch serves a second derivative, and a gradient that is batched or otherwise has no plain memory.
        multiply = torch.mm if torch.is_grad_enabled() or not has_plain_memory(grad) else ctx.matmul.multiply
        left_grad = None if right is None else multiply(grad, right.T)
        right_grad = (
            None if left is None else multiply(grad.T, left).T if ctx.is_right_transposed else multiply(left.T, grad)
        )
        return None, left_grad, right_grad, grad.sum(0) if ctx.needs_input_grad[3] else None
