"""One run under offload to files on a single CPU. The model computes on the mapped files, so nothing is gathered."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.device.relocation import to_files, to_memory
from lightning_memopt.device.state_files import StateFiles, can_stream, is_on_file, is_worth_a_file, loading
from lightning_memopt.errors import listed
from lightning_memopt.optim.chunked_step import ChunkedStep
from lightning_memopt.optim.hooks import around_update
from lightning_memopt.optim.parameters import load_state, weight_names, weights_of
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.lazy_scaling import UntouchedGradient, make_ordinary
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.parallel.zero.torch.offload import OffloadBackend


class MappedBackend(OffloadBackend):
    """Weights, gradients and optimizer state stay ordinary tensors, so a budget can move them at any step."""

    is_repeatable = True

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self._is_needed = self._is_accumulating = False
        self._most_resident = 0
        self._watched: dict[nn.Parameter, tuple[Any, ...]] = {}  # an autograd node, and our hooks on it

    @property
    def _files(self) -> StateFiles:
        assert self._placement.files
        return self._placement.files

    # Placing the state

    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        self._most_resident = self.settings.resident
        super().shard(blocks, optimizers, averages)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        known = len(self._known), len(self._optimizers)
        super().follow(optimizers)
        for optimizer in optimizers:
            if optimizer not in self._optimizers:
                self._optimizers[optimizer] = None
                self._stream_update(optimizer)
        if known != (len(self._known), len(self._optimizers)):
            self._place()

    def _stream_update(self, optimizer: Optimizer) -> None:
        @contextmanager
        def as_a_whole() -> Iterator[None]:
            yield
            self._placement.after_weights(weights_of(optimizer), optimizer)

        is_apart = self._is_per_parameter(optimizer)
        context = ChunkedStep(optimizer, self.job.device, self._placement).instead if is_apart else as_a_whole
        self._hooks.enter_context(around_update(optimizer, context))

    def keep_resident(self, count: int) -> None:
        """Changes `ZeroSettings.resident` during the run."""
        placement, is_more, self._most_resident = self._placement, count > self._most_resident, count
        if is_more or sum(placement.offloadable(each) for each in placement.resident if can_stream(each)) > count:
            self._place()

    def _place(self) -> None:
        placement, weights = self._placement, list(self.job.model.parameters())
        placement.resident, placement.room = {each for each in weights if not can_stream(each)}, self._most_resident
        for weight in filter(can_stream, weights):
            placement.admit([weight])
        leaving = [weight for weight in weights if placement.is_offloaded(weight)]
        streamed = set(leaving if self.settings.offloads_weights(self.job.device) else ())
        with loading():
            pinned = to_files((weight for weight in weights if weight in streamed), self._files)
        states = [optimizer.state.get(weight) for optimizer in self._optimizers for weight in leaving]
        to_files(tensors_in([states, [weight.grad for weight in leaving]]), self._files)
        to_memory(weight for weight in weights if weight not in streamed)
        to_memory(tensors_in([each.state.get(weight) for each in self._optimizers for weight in placement.resident]))
        self._count_offloaded()
        if pinned:
            names = weight_names(self.job.model)
            limit = f"{listed([names[each] for each in pinned])} stay in memory, as other tensors are views of them"
            self.limits[:] = dict.fromkeys([*self.limits, limit])
            self.job.notices.say("aliased weights", f"{limit}.")

    def _shard_average(self, average: nn.Module) -> None:
        self.stream(list(average.parameters()))

    def stream(self, tensors: Iterable[Tensor]) -> None:
        """Takes tensors that the model does not own, such as a callback's copy of it."""
        to_files((each for each in tensors if each not in self._known), self._files)

    def load_optimizers(self, states: Mapping[Optimizer, OptimizerState], weights: Mapping[str, Any]) -> None:
        for optimizer, saved in states.items():
            self._load(optimizer, saved)

    def _load(self, optimizer: Optimizer, saved: OptimizerState) -> None:
        weights = dict(self.job.model.named_parameters())
        owners = {id(value): weights.get(name) for name, entries in saved.state.items() for value in entries.values()}

        def read(stored: StoredTensor) -> Tensor:
            weight = owners.get(id(stored))
            if weight is None or not self._placement.is_offloaded(weight) or not is_worth_a_file(stored.nbytes):
                return stored.read().clone()
            kept = self._files.empty_like(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
            count = (8 << 20) // stored.dtype.itemsize
            for target, values in zip(kept.view(-1).split(count), stored.chunks(count), strict=True):
                self._files.write(target, values)
            return kept

        load_state(optimizer, saved, read)
        self._placement.after_weights(weights_of(optimizer), optimizer)

    def close(self, *, in_step: bool) -> None:
        for weight, (_, *hooks) in self._watched.items():
            for hook in hooks:
                hook.remove()
            if type(weight.grad) is UntouchedGradient:
                weight.grad = None
        self._watched.clear()
        super().close(in_step=in_step)

    def _stored(self, weights: Iterable[nn.Parameter]) -> Iterable[Tensor]:
        return weights

    # Gradients

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        self._is_accumulating = accumulating
        for weight in self._order:
            if weight.requires_grad:
                self._watch(weight)
        yield

    def _watch(self, weight: nn.Parameter) -> None:
        """Hooks on the node come after the user's on the weight, and do not show in a copy of the model."""
        node = torch.autograd.graph.get_gradient_edge(weight).node
        if self._watched.get(weight, (None,))[0] is not node:
            before = node.register_prehook(lambda _: make_ordinary(weight.grad))
            self._watched[weight] = node, before, node.register_hook(lambda *_: self._on_gradient(weight))

    def _on_gradient(self, weight: nn.Parameter) -> None:
        self._read_ahead(weight)
        gradient = weight.grad
        if gradient is None or weight in self._placement.resident or gradient.requires_grad or not can_stream(gradient):
            return
        norm = None if self._is_accumulating else torch.linalg.vector_norm(gradient)
        weight.grad = gradient = gradient if is_on_file(gradient) else self._files.copy_of(gradient)
        if norm is not None:
            UntouchedGradient.mark(gradient, norm)
