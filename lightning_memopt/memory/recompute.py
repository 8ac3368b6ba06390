"""Runs a block again in the backward pass instead of keeping its activations."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_memopt._torch_internals import (
    OpOverload,
    TorchDispatchMode,
    named_argument,
    tensors_in,
    written_arguments,
)
from lightning_memopt.memory.snapshot import Snapshot

aten = torch.ops.aten

# `bmm` is left out on purpose: its result is the attention matrix, the largest activation of all.
_COSTLY = {
    aten.mm.default,
    aten.addmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}


def recompute(call: Callable[[], Any], block: nn.Module, arguments: Any, *, keep_costly: bool = False) -> Any:
    """Returns `call()`, a forward of `block` on `arguments`, keeping only the arguments for the backward pass.

    With `keep_costly` the results of matrix products, convolutions and attention are kept too.
    """
    snapshot = Snapshot(block, arguments)
    kept = _CostlyResults() if keep_costly else None

    def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        return kept or nullcontext(), _Replay(snapshot, kept)

    # `checkpoint` finds the random generators from its tensor arguments, and checks that nobody writes to them.
    with set_checkpoint_early_stop(True):  # the replay of a captured block has no results to go on with
        output = checkpoint(lambda *_: call(), *tensors_in(arguments), use_reentrant=False, context_fn=contexts)
    snapshot.forget_constant_buffers()
    return output


class _Replay(AbstractContextManager[None]):
    """Entered once per backward pass, of which `retain_graph` allows several."""

    def __init__(self, snapshot: Snapshot, kept: "_CostlyResults | None") -> None:
        self._snapshot, self._kept = snapshot, kept

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        # A replay stops at the last saved tensor. What it left unused would be out of place in the next one.
        kept, self._kept = self._kept, None
        with self._snapshot.rewound(), kept.reusing() if kept else nullcontext():
            yield

    def __enter__(self) -> None:
        self._active = self._replaying()
        self._active.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._active.__exit__(*exception)


class _CostlyResults(TorchDispatchMode):
    """Records costly results in the forward and hands them back in the replay.

    PyTorch's selective checkpointing raises when a kept result is written to, as `ReLU(inplace=True)` does, and on a
    second backward. Here such a result is computed again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[OpOverload, deque[list[Any]]] = defaultdict(deque)
        self._by_storage: dict[int, list[Any]] = {}
        self._recording = True

    def reusing(self) -> "_CostlyResults":
        self._recording = False
        self._by_storage.clear()
        return self

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Skipping an operator that draws random numbers would shift the masks after it.
        if operator not in _COSTLY or named_argument(operator, "dropout_p", args, kwargs):
            for tensor in written_arguments(operator, args, kwargs):
                self._by_storage.pop(_storage_id(tensor), []).clear()
            return operator(*args, **kwargs)
        if not self._recording:
            entry = self._results[operator].popleft() if self._results[operator] else []
            return entry.pop() if entry else operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        entry = [tuple(map(_alias, result)) if isinstance(result, tuple) else _alias(result)]
        self._results[operator].append(entry)
        self._by_storage.update({_storage_id(tensor): entry for tensor in tensors_in(result)})
        return result


def _alias(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
