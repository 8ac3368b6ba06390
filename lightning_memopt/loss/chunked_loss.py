"""Defers the logits of a model's vocabulary projections during a step, and reports the outcome."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import is_compiled
from lightning_memopt.blocks.routing import Forward, routed
from lightning_memopt.device import Device
from lightning_memopt.errors import Notices, listed
from lightning_memopt.loss.discovery import InLayer, InStep, linear_heads, vocabularies, vocabulary_weights
from lightning_memopt.loss.head import Head, HeadSize, RowShard
from lightning_memopt.loss.logits import explain_native_read, linear

if TYPE_CHECKING:
    from lightning_memopt.engine.matmul import Matmul

# Under any function mode these leave their fast path, which also gives other values for padding.
_WITH_A_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class ChunkedLoss:
    def __init__(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module],
        device: Device,
        notices: Notices,
        *,
        same_graph: bool = False,
        copy: Callable[[Tensor], Tensor] = Tensor.clone,
        shard_of: Callable[[Tensor], RowShard | None] = lambda _: None,
    ) -> None:
        """Finds the heads. `copy` sets a weight's values aside.

        Set `same_graph` if ranks must get their gradients in one order, whatever their tokens.
        """
        blocks = set(blocks)
        inside = {module for block in blocks for module in block.modules() if module is not block}
        found, sizes = linear_heads(model), vocabularies(model)
        head = partial(Head, device=device, copy=copy, notices=notices, same_graph=same_graph, shard_of=shard_of)
        self._layers = {
            layer: head(name, (layer.out_features, layer.in_features), is_vocabulary=layer.out_features in sizes)
            for name, layer in found.items()
            if layer not in inside
        }
        self._inside_blocks = [name for name, layer in found.items() if layer in inside]
        self._products: dict[tuple[int, ...], Head] = {}
        for name, weight in () if any(map(is_compiled, model.modules())) else vocabulary_weights(model).items():
            shape = (max(weight.shape), min(weight.shape))
            self._products.setdefault(shape, head(name, shape, is_vocabulary=True))
        self._heads = [*self._layers.values(), *self._products.values()]
        self._with_a_fast_path = [
            module for module in model.modules() if isinstance(module, _WITH_A_FAST_PATH) and module not in inside
        ]
        self._has_only_layers: dict[bool, bool] = {}  # in training, and in evaluation
        self._layer_calls = 0
        self._is_in_step = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, head in self._layers.items():
                stack.enter_context(routed(layer, partial(self._run_layer, head), when_compiled="bypass"))
            yield

    def _run_layer(self, head: Head, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_in_step:
            return forward(*args, **kwargs)
        self._layer_calls += head.is_vocabulary
        with InLayer(partial(linear, head)):
            return forward(*args, **kwargs)

    @contextmanager
    def step(self, *, training: bool) -> Iterator[None]:
        for head in self._heads:
            head.begin_step(training=training)
        with attributes(self, _is_in_step=True), self._watching_products(training):
            try:
                yield
            except RuntimeError as error:
                explain_native_read(error)
                raise
        self.compute_survivors("they were kept beyond the step")

    @contextmanager
    def _watching_products(self, training: bool) -> Iterator[None]:
        """Watching slows each operator outside the blocks a little, so it ends once a step has used only layers."""
        if not self._products or self._has_only_layers.get(training):
            yield
            return
        mode, calls = (
            InStep({shape: partial(linear, head) for shape, head in self._products.items()}),
            self._layer_calls,
        )
        with ExitStack() as stack:
            for module in self._with_a_fast_path:
                stack.enter_context(routed(module, _unchanged, when_compiled="bypass"))
            stack.enter_context(mode.watching())
            yield
        if mode.has_found or self._layer_calls > calls:
            self._has_only_layers.setdefault(training, not mode.has_found)

    def compute_survivors(self, reason: str) -> None:
        """Computes the deferred logits that are still referenced, as is needed before the weights change."""
        self._compute(reason, gradients=False)
        self.compute_kept_gradients()

    def compute_kept_gradients(self) -> None:
        """Computes the deferred gradients of logits that `retain_grad` or a hook has kept."""
        self._compute("a hook kept them", gradients=True)

    def _compute(self, reason: str, *, gradients: bool) -> None:
        for head in self._heads:
            for tensor in list(head.tensors.values()):
                if tensor.is_gradient == gradients:
                    tensor.compute(reason)

    def limit_pieces(self, rows: int | None, make_room: Callable[[int], object] = bool) -> None:
        """Follows a budget's plan: a piece has at most `rows`, and logits with more rows than a piece are chunked."""
        for head in self._heads:
            head.most_rows, head.is_planned, head.make_room = rows, True, make_room

    def multiply_with(self, matmul: "Matmul | None") -> None:
        for head in self._heads:
            head.matmul = matmul

    def chunks(self) -> dict[tuple[int, ...], int]:
        """Returns how many chunks have been projected, by the shape of the weight, for the heads that are chunked."""
        applied = [head for head in self._heads if head.applied]
        return {head.shape: sum(each.chunks for each in applied if each.shape == head.shape) for head in applied}

    def deferred_heads(self) -> list[HeadSize]:
        """Returns the sizes of the heads whose logits the latest step deferred."""
        return [head.deferred for head in self._heads if head.deferred]

    def outcome(self) -> tuple[bool, str | None]:
        """Returns whether a loss of the latest step was chunked, and why any logits were computed in full."""
        if not (called := [head for head in self._heads if head.was_called]):
            if self._layers:
                names = listed(head.name for head in self._layers.values())
                return False, f"{names} was not called, or only under `torch.compile`"
            inside = f"{listed(self._inside_blocks)} is inside a block; set `layers` to leave it out"
            return False, inside if self._inside_blocks else "no `nn.Linear` projects to a vocabulary, nor a product"
        if not (heads := [head for head in called if head.is_vocabulary]):
            names, is_small = listed(head.name for head in called), all(head.is_small for head in called)
            return False, f"the output of {names} {'fits in one piece' if is_small else 'is taken for no vocabulary'}"
        reasons = [f"the logits of {head.name} were whole, as {head.why_full}" for head in heads if head.why_full]
        applied = any(head.applied for head in heads)
        unused = None if applied else f"the logits of {listed(head.name for head in heads)} were not used"
        return applied, "; ".join(reasons) or unused


def _unchanged(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)
