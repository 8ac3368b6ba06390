"""Gives a compiled graph eager PyTorch's gradients where its own backward cannot.

That backward has no derivative, takes a zero for the gradient of an unused result, and can fail. So each call gets
two more autograd nodes. The one after the graph sees which results have a gradient. The one before it keeps the
inputs, and if need be differentiates Dynamo's graph eagerly, in place of the compiled backward.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from lightning_memopt._compat.torch import eager_copy, intercept_compiled_backward, storage_id, tensors_in, version_of
from lightning_memopt.autograd.graph import upstream
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.engine.conditions import Conditions
from lightning_memopt.errors import MemOptError, summary

_SMALL = 1 << 12

# The backward of each only moves values about, so a zero stays a zero.
_MOVES = (
    *("Alias", "Cat", "Clone", "Expand", "Permute", "ReshapeAlias", "Select", "Slice", "Split", "Squeeze"),
    *("TBackward", "ToCopy", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View"),
)


class Listener(Protocol):
    def on_failure(self, reason: str) -> None:
        """The compiled backward could not serve."""

    def on_unused(self, code: str, positions: frozenset[int]) -> None:
        """These results of the graph with this code had no gradient, and it was not compiled for that."""


def is_compiled_as_unused(result: Tensor) -> bool:
    """Returns whether a gradient for this result of a graph would bypass the compiled backward."""
    call = getattr(result.grad_fn, "call", None)
    return isinstance(call, _Call) and call.results[result.output_nr] in call.graph.unused


class Differentiable:
    """One graph from Dynamo. Build it before compiling the graph, in which it detaches the `unused` results."""

    def __init__(self, module: fx.GraphModule, unused: frozenset[int]) -> None:
        self.code, self.unused = module.code, unused
        self.eager = eager_copy(module).forward
        self._written: list[int] = []  # inputs, such as batch statistics. The first call, a parity check, finds them
        output = module.graph.output_node()
        results: Any = output.args[0]
        examples = [getattr(node, "meta", {}).get("example_value") for node in results]
        self._reached = _reached(examples)
        with module.graph.inserting_before(output):
            detached = {position: module.graph.call_method("detach", (results[position],)) for position in unused}
        output.args = (tuple(detached.get(position, node) for position, node in enumerate(results)),)
        module.recompile()

    def __call__(self, compiled: Callable[..., Any], arguments: Sequence[Any], listener: Listener) -> Sequence[Any]:
        tensors = {position: value for position, value in enumerate(arguments) if isinstance(value, Tensor)}
        trained = next((tensor for tensor in tensors.values() if tensor.requires_grad), None)
        if trained is None or not torch.is_grad_enabled():
            return compiled(*arguments)
        if any(tensors[position].requires_grad for position in self._written):
            return self.eager(*arguments)
        call = _Call(self, listener, Conditions(with_numpy=False), list(arguments))
        versions = {position: version_of(tensor) for position, tensor in tensors.items()}
        for position, tensor in tensors.items():
            if position in self._written or _may_change(tensor):
                call.arguments[position] = tensor.clone()
            elif not tensor.is_inference():
                call.arguments[position] = None
                call.saved.append(position)
        link = _Before.apply(call, trained.device, *(tensors[position] for position in call.saved))
        results = list(compiled(*arguments))
        self._written = [position for position in tensors if version_of(tensors[position]) != versions[position]]
        if any(tensors[position].requires_grad for position in self._written):
            return results

        given = set(map(storage_id, tensors.values())) - {0}
        call.results = [
            position
            for position, result in enumerate(results)
            if position in self.unused
            or (isinstance(result, Tensor) and result.requires_grad and storage_id(result) not in given)
        ]
        own = [results[position] for position in call.results]
        if source := next((result.grad_fn for result in own if result.grad_fn), None):
            intercept_compiled_backward(source, call.compiled_backward)
        for position, result in zip(call.results, _After.apply(call, link, *own) if own else (), strict=True):
            results[position] = result
        return results

    def is_compiled_for(self, used: set[int], absent: set[int]) -> bool:
        """A zero is as good as no gradient if it passes only through what the other gradients pass through."""
        if used & self.unused:
            return False
        reached = set().union(*(self._reached[position] for position in used))
        return all(self._reached[position] <= reached for position in absent - self.unused)


def _may_change(tensor: Tensor) -> bool:
    """A buffer may be written before the backward pass, and a small one costs nothing to copy."""
    return type(tensor) is Tensor and not tensor.requires_grad and tensor.numel() <= _SMALL


def _reached(examples: Iterable[Any]) -> list[set[int]]:
    numbers: dict[Any, int] = {}
    reached = []
    for position, example in enumerate(examples):
        nodes = upstream(tensors_in(example))
        computing = (node for node in nodes if not node.name().startswith(_MOVES))
        reached.append({numbers.setdefault(node, len(numbers)) for node in computing} if nodes else {-1 - position})
    return reached


@dataclass
class _Call:
    graph: Differentiable
    listener: Listener
    conditions: Conditions
    arguments: list[Any]  # without those that autograd saves
    saved: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    is_eager: bool = False

    def begin_backward(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(self.results, gradients, strict=True)
        self.gradients = {position: gradient for position, gradient in pairs if gradient is not None}
        absent = {*self.results} - {*self.gradients}
        self.is_eager = True
        if not self.gradients:
            return
        if torch.is_grad_enabled():
            self.listener.on_failure("a second derivative passes through it")
        elif not self.graph.is_compiled_for({*self.gradients}, absent):
            self.listener.on_unused(self.graph.code, frozenset(absent))
        else:
            self.is_eager = False

    def compiled_backward(self, backward: Callable[[], Any]) -> Any:
        if self.is_eager:
            return None
        try:
            return backward()
        except Exception as error:
            if isinstance(error, MemOptError) or failed_allocation(error):
                raise
            self.is_eager = True
            self.listener.on_failure(f"its backward raised {summary(error)}")
            return None

    def eager_backward(self, saved: Sequence[Tensor], gradients: dict[int, Tensor]) -> list[Tensor | None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), self.conditions.restored():
            # The gradient stops at the views, so that no hook of an input fires.
            inputs = [tensor.view_as(tensor) if tensor.requires_grad else tensor for tensor in saved]
            arguments = [value.clone() if isinstance(value, Tensor) else value for value in self.arguments]
            for position, tensor in zip(self.saved, inputs, strict=True):
                arguments[position] = tensor
            results = self.graph.eager(*arguments)
        used = [position for position in gradients if results[position].requires_grad]
        found = torch.autograd.grad(
            [results[position] for position in used],
            [tensor for tensor in inputs if tensor.requires_grad],
            [gradients[position] for position in used],
            create_graph=create_graph,
            allow_unused=True,
        )
        remaining = iter(found)
        return [next(remaining) if tensor.requires_grad else None for tensor in inputs]


class _Before(torch.autograd.Function):
    """Autograd runs the newest of the nodes that are ready, so this one's backward follows the compiled one."""

    @staticmethod
    def forward(ctx: Any, call: _Call, device: torch.device, *inputs: Tensor) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        gradients, call.gradients = call.gradients, {}
        if call.is_eager and gradients:
            return None, None, *call.eager_backward(ctx.saved_tensors, gradients)
        return (None,) * (2 + len(call.saved))


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, link: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        # Autograd refuses a write to a view from here. One to a result that shares memory would go unnoticed.
        sharing = Counter(map(storage_id, results))
        return tuple(each.view_as(each) if sharing[storage_id(each)] > 1 else each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.begin_backward(gradients)
        return None, None, *gradients
