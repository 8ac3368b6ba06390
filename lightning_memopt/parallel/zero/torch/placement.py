"""Decides which weights keep their state on the device under offload, and gives the others' state its place."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.relocation import to_files
from lightning_memopt.device.state_files import StateFiles, can_stream, is_on_file
from lightning_memopt.optim.chunked_step import StatePlacement
from lightning_memopt.parallel.sharded_parameter import own_data
from lightning_memopt.parallel.zero.lazy_scaling import UntouchedGradient
from lightning_memopt.parallel.zero.settings import ZeroSettings

READ_AHEAD = 64 * MIB  # of weights


class OffloadPlacement(StatePlacement):
    """A resident weight has its gradient and its optimizer state on the device too. Without offload all are."""

    def __init__(self, settings: ZeroSettings, device: torch.device, ranks: int) -> None:
        self.files: StateFiles | None = None
        self.moments = 2.0  # the optimizers' state, in multiples of the weights
        self.resident: set[nn.Parameter] = set()
        self.room = settings.resident  # in bytes, for more resident weights
        self._settings, self._device, self._ranks = settings, device, ranks
        self.offloads = settings.offload is not None
        self._expected: set[nn.Parameter] = set()

    def admit(self, weights: Sequence[nn.Parameter]) -> None:
        """Makes all of them resident, if there is room."""
        if (needed := sum(map(self.offloadable, weights))) <= self.room:
            self.room -= needed
            self.resident.update(weights)

    def offloadable(self, weight: nn.Parameter) -> int:
        """Returns how many bytes of this rank's state offload takes off the device."""
        copies = self._settings.offloads_weights(self._device) + weight.requires_grad * (1 + self.moments)
        return int(weight.nbytes * copies) // self._ranks

    def is_offloaded(self, weight: nn.Parameter) -> bool:
        return self.offloads and weight not in self.resident

    def files_for(self, weight: nn.Parameter) -> StateFiles | None:
        return self.files if self.is_offloaded(weight) else None

    def device_of(self, weight: nn.Parameter) -> torch.device:
        """Returns where the optimizer updates it."""
        return torch.device("cpu") if self.is_offloaded(weight) else self._device

    def keep(self, weight: nn.Parameter, tensor: Tensor) -> Tensor:
        """Returns a tensor of the weight's state in its place."""
        return files.keep(tensor) if (files := self.files_for(weight)) else tensor.to(self.device_of(weight))

    # For the update

    def empty(self, weight: nn.Parameter, like: Tensor) -> Tensor:
        layout = like.new_empty(weight.shape, device="meta")
        return files.empty_like(layout) if (files := self.files_for(weight)) else super().empty(weight, like)

    def fill(self, target: Tensor, values: Tensor) -> None:
        if self.files and is_on_file(target):
            self.files.write(target, values)
        else:
            super().fill(target, values)

    def gradient(self, weight: nn.Parameter, span: slice | None) -> Tensor:
        gradient = weight.grad
        return gradient.values_of(span) if type(gradient) is UntouchedGradient else super().gradient(weight, span)

    def expect(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        coming = first_bytes(weights, READ_AHEAD)
        for weight in coming if self.files else ():
            if self.files and weight not in self._expected:
                gradient = weight.grad.stored() if type(weight.grad) is UntouchedGradient else weight.grad
                self.files.read_ahead(tensors_in([weight, gradient, optimizer.state.get(weight)]))
        self._expected = set(coming)

    def before_part(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        if self.files:
            self.files.window.limit()
            for tensor in tensors_in([[weight, optimizer.state.get(weight)] for weight in weights]):
                if can_stream(tensor) and tensor.is_contiguous():
                    self.files.prepare_to_write(tensor)

    def after_weights(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        """An optimizer makes its state at the first step, and some replace it at each."""
        for weight in weights:
            if files := self.files_for(weight):
                to_files(tensors_in(optimizer.state.get(weight)), files)


def first_bytes(weights: Iterable[nn.Parameter], count: int) -> list[nn.Parameter]:
    """Returns the first weight, and those that begin within `count` bytes after it."""
    taken: list[nn.Parameter] = []
    for weight in weights:
        if count <= 0:
            break
        count -= own_data(weight).nbytes * bool(taken)
        taken.append(weight)
    return taken
