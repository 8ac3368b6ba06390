"""Runs a block again in the backward pass instead of keeping its activations."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from lightning_memopt._compat.torch import (
    OpOverload,
    TorchDispatchMode,
    checkpoint,
    fused_attention_operators,
    named_argument,
    tensors_in,
    written_arguments,
)
from lightning_memopt._saved_tensors import pack_checked, saving_with, unpack_checked
from lightning_memopt.blocks.forward import Forward
from lightning_memopt.blocks.saved import count_as_saved
from lightning_memopt.blocks.snapshot import Snapshot

aten = torch.ops.aten

HOST = "layer, inputs on the host"  # a mode that only a budget chooses

# `bmm` is left out on purpose: its result is the attention matrix, the largest activation of all.
COSTLY = {aten.mm.default, aten.addmm.default, aten.convolution.default, *fused_attention_operators()}


def recompute(
    forward: Forward,
    block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    keep_costly: bool = False,
    on_host: bool = False,
    forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """Returns `forward(*args, **kwargs)` of `block`, keeping only the arguments for the backward pass.

    With `keep_costly` the results of matrix products, convolutions and attention are kept too. With `on_host` the
    activations among the arguments wait in host memory. `forward_context` is one that the caller is in, and that
    the replay must be in too.
    """
    # Only `checkpoint` may refer to a tensor that moves, or it would stay on the device as well.
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    moved = {key: value for key, value in arguments.items() if on_host and _is_activation(value)}
    staying = {key: None if key in moved else value for key, value in arguments.items()}
    keys, count = list(moved), len(args)
    snapshot = Snapshot(block, (tuple(staying.values()),))
    kept = _CostlyResults() if keep_costly else None

    def call(*tensors: Tensor) -> Any:
        values = staying | dict(zip(keys, tensors, strict=False))
        return forward(*[values.pop(position) for position in range(count)], **values)

    def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        return kept or nullcontext(), _Replay(snapshot, kept, forward_context)

    # `checkpoint` finds the random generators from its tensor arguments, and checks that nobody writes to them.
    # It must stop early: the replay of a captured block has no results to go on with.
    with set_checkpoint_early_stop(True), _saving_on_host(moved.values()) if moved else nullcontext():
        tensors = (*moved.values(), *tensors_in(list(staying.values())))
        output = checkpoint(call, tensors, contexts)
    snapshot.forget_constant_buffers()
    count_as_saved(kept.tensors() if kept else ())
    return output


def _is_activation(value: Any) -> bool:
    """A copy of any other would have other strides, and with them another compiled graph."""
    return type(value) is Tensor and value.requires_grad and value.layout == torch.strided and value.is_contiguous()


def _saving_on_host(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    chosen = set(map(id, tensors))

    def pack(tensor: Tensor) -> Any:
        if id(tensor) not in chosen:
            return partial(unpack_checked, pack_checked(tensor))
        stored = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)
        return partial(stored.to, tensor.device, non_blocking=True)

    return saving_with(pack, lambda restore: restore())


@contextmanager
def _keeping_autocast(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """`checkpoint` has restored the block's own autocast state, which may differ from the one that `context` sets."""
    devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
    states = {device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) for device in devices}
    with context(), ExitStack() as stack:
        for device, state in states.items():
            if state != (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)):
                stack.enter_context(torch.autocast(device, *state))
        yield


class _Replay(AbstractContextManager[None]):
    """Entered once per backward pass, of which `retain_graph` allows several."""

    def __init__(self, snapshot: Snapshot, kept: "_CostlyResults | None", context: Callable[[], Any]) -> None:
        self._snapshot, self._kept, self._context = snapshot, kept, context

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        # A replay stops at the last saved tensor. What it left unused would be out of place in the next one.
        kept, self._kept = self._kept, None
        with _keeping_autocast(self._context), self._snapshot.rewound(), kept.reusing() if kept else nullcontext():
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

    def tensors(self) -> Iterator[Tensor]:
        for entries in self._results.values():
            yield from tensors_in(list(entries))

    def reusing(self) -> "_CostlyResults":
        self._recording = False
        self._by_storage.clear()
        return self

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Skipping an operator that draws random numbers would shift the masks after it.
        if operator not in COSTLY or named_argument(operator, "dropout_p", args, kwargs):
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
