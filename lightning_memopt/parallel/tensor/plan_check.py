"""Compares each split block once with its unsplit self, on the first input that it gets.

The unsplit self gathers no weight: each column's output is joined, and each row takes its share of the full input.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import (
    UnderCompiler,
    all_collectives_issued,
    flattened,
    forward_hook_tables,
    is_within_function_transform,
    tensors_in,
)
from lightning_memopt.blocks.cuts import is_ordinary
from lightning_memopt.blocks.discovery import has_forward
from lightning_memopt.blocks.rewind.snapshot import Snapshot, is_equal
from lightning_memopt.blocks.routing import Args, Forward, Kwargs, routed, unrouted
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.errors import ConfigurationError, MemOptError, summary
from lightning_memopt.parallel.layout import TensorCut
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.tensor.layers import SplitLayer
from lightning_memopt.parallel.tensor.rules import Style
from lightning_memopt.parallel.zero.interface import Job

_ENOUGH = (2, 32)  # samples and tokens
_TOLERANCE = 2e-3  # of a norm. It allows for TF32

Context = Callable[[], AbstractContextManager[None]]


class Views(NamedTuple):
    """Has the contexts in which a block sees its attributes and weights in full, and as this rank's parts."""

    unsplit: Context
    split: Context


class PlanCheck:
    def __init__(
        self, job: Job, layers: Sequence[SplitLayer], comparing: Callable[[nn.Module], AbstractContextManager[Views]]
    ) -> None:
        self._job, self._group, self._comparing = job, job.ranks.tensor, comparing
        self._layers = {layer.module: layer for layer in layers}
        self._names = {module: name or type(module).__name__ for name, module in job.model.named_modules()}
        self._pending: dict[nn.Module, ExitStack] = {}  # the smallest modules that hold a column and a row
        if self._find_pairs(job.model) & {Style.COLUMN, Style.ROW}:  # some lack a partner
            paired = {each for module in self._pending for each in module.modules()}
            for module in filter(has_forward, job.model.modules()):
                if any(each in self._layers and each not in paired for each in module.children()):
                    self._pending[module] = ExitStack()

    def _find_pairs(self, module: nn.Module) -> set[Style]:
        """Returns the styles within the module, without the columns and rows that have found each other."""
        own = {layer.rule.style} if (layer := self._layers.get(module)) else set()
        styles = own.union(*map(self._find_pairs, module.children()))
        if not ({Style.COLUMN, Style.ROW} <= styles and has_forward(module)):
            return styles
        self._pending[module] = ExitStack()
        return styles - {Style.COLUMN, Style.ROW}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Serves the modules that are called outside any block."""

        def route(module: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            self.examine(module, forward, args, kwargs)
            return forward(*args, **kwargs)

        with ExitStack() as stack:
            for module, routing in self._pending.items():
                stack.enter_context(routing).enter_context(routed(module, partial(route, module)))
            yield

    def examine(self, block: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> None:
        """Raises on every rank of the group if splitting changes what the block computes. Later calls cost nothing."""
        new = self._pending and [module for module in block.modules() if module in self._pending]
        if not new or is_within_function_transform() or not all(each.is_split for each in self._layers.values()):
            return
        forward = forward.function if isinstance(forward, UnderCompiler) else forward
        with self._comparing(block) as views, unrouted(), torch.no_grad(), _unobserved(block):
            for module in new:
                self._pending.pop(module).close()
            difference = self._difference(block, forward, (args, kwargs), views)
        if difference := next(filter(None, self._group.gather(difference)), None):
            raise ConfigurationError(
                f"tensor_parallel={self._group.size} would change what {self._names.get(block, 'a block')} computes: "
                f"{difference}. Between a column and its row each feature or head must be computed by itself, which "
                'rules out a softmax or norm across them. In `tensor_parallel_plan`, "divide" each count of heads, '
                "give a fused column its parts and each column a row, or leave these layers out. An input that has "
                "every head, such as the cache of prefix tuning, cannot be split."
            )

    def _difference(self, block: nn.Module, forward: Forward, arguments: Any, views: Views) -> str | None:
        snapshot, rows, differing = Snapshot(block, *arguments), deque[tuple[Tensor, Tensor]](), list[str]()

        def run(view: Context, stand_in: Any, dims: int) -> list[Tensor] | Exception:
            args, kwargs = _shortened(arguments, dims)
            with snapshot.rewound(), view(), ExitStack() as stack:
                for layer in filter(None, map(self._layers.get, block.modules())):
                    stack.enter_context(
                        attributes(layer.module, forward=partial(stand_in, layer, layer.module.forward))
                    )
                streams = snapshot.random_states()
                try:
                    results = tensors_in(forward(*args, **kwargs))
                except Exception as error:
                    if isinstance(error, MemOptError) or failed_allocation(error):
                        raise
                    return error
                is_random = not is_equal(streams, snapshot.random_states())
                return RuntimeError("it draws random numbers in eval mode") if is_random else results

        def unsplit(layer: SplitLayer, own: Forward, input: Tensor) -> Tensor:
            if layer.rule.style is Style.ROW:
                share = input.chunk(self._group.size, -1)[self._group.rank].clone()
                rows.append((share, output := own(share)))
                return output.clone()
            return self._joined(own(input), layer.rule.parts) if layer.rule.style is Style.COLUMN else own(input)

        def split(layer: SplitLayer, own: Forward, input: Tensor) -> Tensor:
            if layer.rule.style is not Style.ROW:
                return own(input)
            expected, output = rows.popleft()  # which keeps rounding errors from growing
            differing.extend([f"the input of {self._names[layer.module]} differs"] * _differ(input, expected))
            return output

        before = self._own_collectives()
        for dims in range(len(_ENOUGH), -1, -1):
            rows.clear()
            if not isinstance(expected := run(views.unsplit, unsplit, dims), Exception):
                break
        if before != self._own_collectives():  # it was written for the split, and has no unsplit self
            return None
        if isinstance(expected, Exception):
            message = f"{self._names.get(block, 'A block')} could not be compared with its unsplit self"
            self._job.notices.say(
                f"plan of {type(block)}", f"{message} ({summary(expected)}), so check its `tensor_parallel_plan`."
            )
            return None
        if isinstance(actual := run(views.split, split, dims), Exception):
            return f"it runs unsplit, and split it raises {summary(actual)}"
        # A result of another shape is itself split, as the attention weights of this rank's heads are.
        pairs = (pair for pair in zip(actual, expected, strict=False) if pair[0].shape == pair[1].shape)
        return next(iter(differing), "its result differs" if any(_differ(*pair) for pair in pairs) else None)

    def _own_collectives(self) -> list[int]:
        """Counts those of the user's code."""
        groups = [group for group in self._job.ranks.mesh if isinstance(group, Group) and group.process_group]
        return all_collectives_issued(*(each for group in groups for each in (group.process_group, group.host_group)))

    def _joined(self, part: Tensor, parts: tuple[int, ...]) -> Tensor:
        shape = torch.Size([*part.shape[:-1], part.shape[-1] * self._group.size])
        return TensorCut(shape, Split(part.ndim - 1, parts), self._group, part.device).join(part)


@contextmanager
def _unobserved(block: nn.Module) -> Iterator[None]:
    """Within this context the block is in eval mode, and neither a hook nor a compiler sees its calls."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in block.modules():
            stack.enter_context(attributes(module, training=False))
        for hooks in forward_hook_tables(block.modules()):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _shortened(arguments: Any, dims: int) -> Any:
    """Returns copies with fewer samples, and if `dims` is 2 fewer tokens, in each dimension that has their number."""
    leaves, rebuild = flattened(arguments)
    first = next((each for each in tensors_in(leaves) if is_ordinary(each)), torch.empty(0))
    sizes = list(zip(first.shape[:-1][:dims], _ENOUGH, strict=False))

    def short(tensor: Tensor) -> Tensor:
        index = [slice(None)] * tensor.ndim
        for leading, (size, enough) in enumerate(sizes):
            dims = [leading] if tensor is first or not leading else range(tensor.ndim)
            for dim in (dim for dim in dims if tensor.shape[dim:][:1] == (size,) and index[dim] == slice(None)):
                index[dim] = slice(enough)
        return tensor[tuple(index)].clone()

    copies = {id(each): short(each) for each in tensors_in(leaves) if is_ordinary(each)}
    return rebuild([copies.get(id(leaf), leaf) for leaf in leaves])


def _differ(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not (actual.is_floating_point() and is_ordinary(actual)):
        return actual.shape != expected.shape
    kind = actual.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else actual.dtype
    tolerance = max(torch.finfo(dtype).eps, _TOLERANCE)
    return bool((actual.float() - expected.float()).norm() > tolerance * expected.float().norm())
