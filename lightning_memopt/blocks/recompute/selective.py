"""Keeps the costly results of a block's first run, so that its replay need not compute them again."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import (
    OpOverload,
    TorchDispatchMode,
    fused_attention_operators,
    named_argument,
    storage_id,
    tensors_in,
    written_arguments,
)

aten = torch.ops.aten

# `bmm` is left out on purpose: its result is the attention matrix, the largest activation of all.
COSTLY = {aten.mm.default, aten.addmm.default, aten.convolution.default, *fused_attention_operators()}


class CostlyResults(TorchDispatchMode):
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

    def reusing(self) -> "CostlyResults":
        self._recording = False
        self._by_storage.clear()
        return self

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Skipping an operator that draws random numbers would shift the masks after it.
        if operator not in COSTLY or named_argument(operator, "dropout_p", args, kwargs):
            for tensor in written_arguments(operator, args, kwargs):
                self._by_storage.pop(storage_id(tensor), []).clear()
            return operator(*args, **kwargs)
        if not self._recording:
            entry = self._results[operator].popleft() if self._results[operator] else []
            return entry.pop() if entry else operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        entry = [tuple(map(_alias, result)) if isinstance(result, tuple) else _alias(result)]
        self._results[operator].append(entry)
        self._by_storage.update({storage_id(tensor): entry for tensor in tensors_in(result)})
        return result


def _alias(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
