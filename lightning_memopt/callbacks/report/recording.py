"""Records one training batch in detail: its timeline, and what each block saves."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_memopt._compat.torch import is_within_function_transform, storage_id, tensors_in
from lightning_memopt.autograd.saved_tensors import SavedBytes, is_within_checkpoint
from lightning_memopt.blocks.routing import Forward, routed
from lightning_memopt.budget.advice import Call
from lightning_memopt.callbacks.report.timeline import Timeline


@dataclass
class BlockUse:
    saved: int | None = None  # None if it could not be measured
    is_checkpointed: bool = False  # by the model itself


class _Saved(SavedBytes):
    def __init__(self, ignored: Iterable[Tensor]) -> None:
        super().__init__(ignored)
        self.sizes: dict[int, int] = {}  # by storage

    def add(self, tensor: Tensor) -> None:
        before = self.total
        super().add(tensor)
        self.sizes.setdefault(storage_id(tensor), self.total - before)

    def among(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.sizes.get(storage, 0) for storage in set(map(storage_id, tensors)))


class Recording:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.blocks: dict[str, BlockUse] = {}  # those that ran outside the user's `torch.compile`
        self.calls: list[Call] = []  # whose moments are the timeline's stretches
        self._earlier_inputs = WeakTensorKeyDictionary()  # a mask that all blocks get counts for the first
        self._saved_in_pass: Counter[str] = Counter()  # L-BFGS and a GAN make several in a step
        self._zeroing_at = 0
        self._hooks = ExitStack()

    def run_block(
        self, name: str, block: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        use, timeline = self.blocks.setdefault(name, BlockUse()), self.timeline
        inputs, weights = tensors_in((args, kwargs)), [*block.parameters(), *block.buffers()]
        if is_within_function_transform() or not all(map(_is_ordinary, inputs + weights)):
            return forward(*args, **kwargs)
        use.saved = use.saved or 0
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        new_inputs = sum(tensor.nbytes for tensor in inputs if tensor not in self._earlier_inputs)
        ignored = weights + [tensor for tensor in inputs if tensor in self._earlier_inputs]
        self._earlier_inputs.update(dict.fromkeys(inputs))
        if timeline.phase == "backward":  # a replay, perhaps of a forward that ran without gradients
            use.saved, use.is_checkpointed = use.saved or new_inputs, True
            return forward(*args, **kwargs)

        timeline.mark("forward", name)
        before, start = timeline.activations, timeline.points[-1]
        if is_within_checkpoint():
            output, saved, results, dropped = forward(*args, **kwargs), new_inputs, 0, 0
        else:
            with (counter := _Saved(ignored)):
                output = forward(*args, **kwargs)
            saved = counter.total
            # A result that it saves is also the next block's input. Recompute keeps that, and all of its own.
            results = counter.among(filter(_is_ordinary, inputs + tensors_in(output))) - counter.among(inputs)
            dropped = max(saved - results - max(new_inputs, counter.among(inputs)), 0)
        self._saved_in_pass[name] += saved
        use.saved = max(use.saved, self._saved_in_pass[name])
        timeline.mark("forward", at_least=before + saved - results)
        seconds = timeline.points[-1].seconds - start.seconds
        self.calls.append(Call(name, saved - results, dropped, seconds, start.stretch))
        for result in tensors_in(output):
            if result.grad_fn:
                hook = partial(self._before_backward_of, len(self.calls) - 1, timeline.activations)
                self._hooks.enter_context(result.grad_fn.register_prehook(hook))
                break
        return output

    def before_zero_grad(self) -> None:
        self.timeline.mark(self.timeline.phase)
        self._zeroing_at = len(self.timeline.points)

    def before_backward(self) -> None:
        """Marks the start of the backward pass, so that freed but resident gradients do not pass for activations."""
        follows_zeroing = self._zeroing_at == len(self.timeline.points)
        self.timeline.mark("backward", exactly=self.timeline.activations if follows_zeroing else None)

    def after_backward(self) -> None:
        self.timeline.mark("update", exactly=0)
        self._saved_in_pass.clear()

    def stop(self) -> None:
        self._hooks.close()
        self.timeline.stop()

    def _before_backward_of(self, index: int, activations: int, _: Any) -> None:
        if self.timeline.phase == "backward":  # and not a gradient penalty within the forward pass
            self.timeline.mark("backward", self.calls[index].block, exactly=activations)
            self.calls[index] = self.calls[index]._replace(backward=self.timeline.stretch)


class Taps:
    """Sends the blocks' calls through a recording while there is one."""

    def __init__(self, blocks: Mapping[str, nn.Module]) -> None:
        self.blocks = blocks
        self._recording: Recording | None = None
        self._routes: dict[str, ExitStack] = {}

    def connect(self, recording: Recording) -> None:
        self._recording = recording
        for name, block in self.blocks.items():
            if name not in self._routes:
                self._routes[name] = ExitStack()
                self._routes[name].enter_context(routed(block, partial(self._run, name), when_compiled="bypass"))

    def disconnect(self) -> None:
        """Takes the taps off the blocks.

        One that `torch.compile` has traced keeps its idle tap, or it would recompile.
        """
        for name in self._recording.blocks if self._recording else ():
            self._routes.pop(name).close()
        self._recording = None

    def close(self) -> None:
        while self._routes:
            self._routes.popitem()[1].close()

    def _run(self, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._recording is None:
            return forward(*args, **kwargs)
        try:
            return self._recording.run_block(name, self.blocks[name], forward, args, kwargs)
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                error.add_note(f"MemoryReport sets such hooks to measure {name}. Train this model without it.")
            raise


def _is_ordinary(tensor: Tensor) -> bool:
    """Returns whether the tensor has a storage to count, which fake, sharded, lazy and sparse ones do not."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
