"""Finds a model's vocabulary projections, defers their logits during a step, and reports the outcome."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import FakeTensor, is_within_function_transform
from lightning_memopt._notices import Notices, listed
from lightning_memopt._saved_tensors import is_within_checkpoint
from lightning_memopt._scoped import attributes
from lightning_memopt.blocks.forward import Forward, routed
from lightning_memopt.loss.cross_entropy import piece_rows
from lightning_memopt.loss.deferred import Family
from lightning_memopt.loss.logits import Logits, project

_ORDINARY = (Tensor, nn.Parameter, FakeTensor)  # the planner traces the loss too


class ChunkedLoss:
    def __init__(
        self, model: nn.Module, blocks: Iterable[nn.Module], notices: Notices, *, same_graph: bool = False
    ) -> None:
        """Finds the heads. Set `same_graph` if ranks must get their gradients in one order, whatever their tokens."""
        inside = {module for block in blocks for module in block.modules() if module is not block}
        found = _vocabulary_projections(model)
        self._heads = [
            _Head(name, module, notices, same_graph) for name, module in found.items() if module not in inside
        ]
        self._inside_blocks = [name for name, module in found.items() if module in inside]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for head in self._heads:
                stack.enter_context(routed(head.module, head.run, when_compiled="bypass"))
            yield

    @contextmanager
    def step(self, *, training: bool) -> Iterator[None]:
        for head in self._heads:
            head.begin_step(training=training)
        try:
            yield
            self.compute_survivors("they were kept beyond the step")
        finally:
            for head in self._heads:
                head.families = None

    def compute_survivors(self, reason: str) -> None:
        """Computes the deferred logits that are still referenced, as is needed before the weights change."""
        for head in self._heads:
            for family in head.families or ():
                family.compute(reason)
        self.compute_kept_gradients()

    def compute_kept_gradients(self) -> None:
        """Computes the deferred gradients of logits that `retain_grad` or a hook has kept."""
        for head in self._heads:
            for family in list(head.gradients):
                family.compute("a hook kept them")

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for head in self._heads:
                stack.enter_context(attributes(head, families=None))
            yield

    def limit_pieces(self, rows: int | None) -> None:
        for head in self._heads:
            head.most_rows = rows

    def chunked_shapes(self) -> list[tuple[int, ...]]:
        """Returns the weight shapes of the heads whose loss was chunked in the latest step."""
        return [(head.module.out_features, head.module.in_features) for head in self._heads if head.applied]

    def outcome(self) -> tuple[bool, str | None]:
        """Returns whether a loss of the latest step was chunked, and why any logits were computed in full."""
        if not self._heads:
            inside = f"{listed(self._inside_blocks)} is inside a block; set `layers` to leave it out"
            return False, inside if self._inside_blocks else "no `nn.Linear` projects to a vocabulary"
        called = [head for head in self._heads if head.was_called]
        if not called:
            return False, f"{listed(head.name for head in self._heads)} was not called, or only under `torch.compile`"
        reasons = [f"the logits of {head.name} were whole, as {head.why_full}" for head in called if head.why_full]
        applied = any(head.applied for head in called)
        unused = None if applied else f"no cross-entropy of {listed(head.name for head in called)} was taken"
        return applied, "; ".join(reasons) or unused


def heads_of(model: nn.Module) -> list[nn.Linear]:
    return list(_vocabulary_projections(model).values())


def _vocabulary_projections(model: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers with as many outputs as an embedding has rows, or more than any MLP has."""
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module.out_features > module.in_features * (1 if module.out_features in vocabularies else 8)
    }


def _are_ordinary(input: Tensor, weight: Tensor) -> bool:
    """Returns whether both are plain dense tensors that `F.linear` would accept."""
    return (
        all(type(tensor) in _ORDINARY and tensor.layout == torch.strided for tensor in (input, weight))
        and not (input.is_nested or is_within_function_transform())
        and weight.ndim == 2
        and input.shape[-1:] == weight.shape[1:]
        and (input.dtype == weight.dtype or torch.is_autocast_enabled(input.device.type))
    )


class _Head(TorchFunctionMode):
    """Intercepts `F.linear` during the forward of one vocabulary projection, even a subclass's forward."""

    def __init__(self, name: str, module: nn.Linear, notices: Notices, same_graph: bool) -> None:
        self.name, self.module = name, module
        self.families: list[Family] | None = None  # those of this step; None between steps
        self.gradients: WeakSet[Family] = WeakSet()
        self.was_called = self.applied = False
        self.why_full: str | None = None
        self.most_rows: int | None = None
        self._notices, self._same_graph = notices, same_graph
        self._has_trained = self._is_reporting = False

    def begin_step(self, *, training: bool) -> None:
        self.families = []
        self._has_trained |= training
        self._is_reporting = training or not self._has_trained
        if self._is_reporting:
            self.was_called, self.applied, self.why_full = False, False, None

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.families is None:
            return forward(*args, **kwargs)
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.families is not None
        self.was_called |= self._is_reporting
        if not _are_ordinary(input, weight):
            self.on_read("the head got nested, quantized or transformed tensors", quietly=True)
            return F.linear(input, weight, bias)
        is_small = input.shape[:-1].numel() <= self.chunk_rows(weight)
        if is_within_checkpoint():  # its replay comes after the step, and must save the same tensors
            self.on_read("the head runs under `torch.utils.checkpoint`", quietly=is_small)
            return F.linear(input, weight, bias)
        if is_small:
            self.on_read("they fit in one piece", quietly=True)
            return project(input, weight, bias, None) if self._same_graph else F.linear(input, weight, bias)
        logits = project(input, weight, bias, self)
        assert isinstance(logits, Logits)
        self.families.append(logits.family)
        return logits

    def chunk_rows(self, weight: Tensor) -> int:
        default = piece_rows(*weight.shape)
        return min(default, self.most_rows or default)

    def on_gradient(self, family: Family) -> None:
        self.gradients.add(family)

    def on_loss(self) -> None:
        self.applied |= self._is_reporting

    def on_read(self, reason: str, *, quietly: bool = False) -> None:
        if not self._is_reporting:
            return
        self.why_full = self.why_full or reason
        if self._has_trained and not quietly:
            self._notices.say(
                ("logits", self.name),
                f"The logits of {self.name} were computed whole, as {reason}. `chunked_loss` saves their memory only "
                "if they go to `cross_entropy` and nowhere else. Set chunked_loss=False if the step needs them.",
            )
