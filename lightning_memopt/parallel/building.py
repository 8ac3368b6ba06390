"""Sends a model's weights to files while it is built, so that no rank holds all of them."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.scoped import environment
from lightning_memopt.device.relocation import to_files
from lightning_memopt.device.state_files import StateFiles, can_stream, is_on_file, loading
from lightning_memopt.errors import ConfigurationError, Notices

_COPYING = (Tensor.clone, Tensor.to, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)


@dataclass(frozen=True)
class Building:
    """Fills one place after another with weights. A place is a folder, or a number of bytes in memory."""

    places: Sequence[Path | int]
    must: bool  # else they stay in memory if no folder can take them
    notices: Notices

    @contextmanager
    def spilling(self, model: nn.Module | None = None) -> Iterator[None]:
        """Covers the weights that `model` has, and those that are made within this context.

        The building code runs as it is, on ordinary tensors, so the values are those that it would have given them.
        """
        with (
            ExitStack() as stack,
            _Spiller(self, stack) as spiller,
            environment(HF_DEACTIVATE_ASYNC_LOAD="1"),  # its threads would read and convert all weights ahead
            register_module_parameter_registration_hook(spiller.on_weight),
            loading(),
        ):
            spiller.move([each for each in (model.parameters() if model else ()) if spiller.must_go(each)])
            yield
            spiller.move_waiting()


class _Spiller(TorchFunctionMode):
    """As a mode it sees the copies that register no weight: `copy.deepcopy`, and a change of dtype."""

    def __init__(self, building: Building, stack: ExitStack) -> None:
        super().__init__()
        self._building, self._stack, self._places = building, stack, iter(building.places)
        self._room, self._folder = 0.0, Path()
        self._move_on()
        self._waiting: list[weakref.ref[Tensor]] = []

    def _move_on(self) -> bool:
        """Goes to the next folder, and takes the memory that comes before it. Returns whether there is one."""
        self._files: StateFiles | None = None
        for place in self._places:
            if isinstance(place, Path):
                self._folder = place
                return True
            self._room += place
        return False

    def must_go(self, weight: Tensor) -> bool:
        if not (can_stream(weight) and weight.is_cpu) or is_on_file(weight):
            return False
        stays = weight.nbytes <= self._room
        self._room -= weight.nbytes * stays
        return not stays

    def on_weight(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        """A weight waits for the next large one, by when its constructor has most often given it values."""
        if weight is not None and self.must_go(weight):
            self.move_waiting()
            self._waiting.append(weakref.ref(weight))

    def move_waiting(self) -> None:
        alive = [weight for reference in self._waiting if (weight := reference()) is not None]
        self._waiting = [weakref.ref(weight) for weight in self.move(alive)]

    def move(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns those that cannot move yet."""
        try:
            if tensors and not self._files:
                self._files = StateFiles.at(self._folder)
                self._stack.enter_context(self._files.window.loading())
            return to_files(tensors, self._files) if self._files else []
        except ConfigurationError as error:
            if self._building.must:
                raise
            if self._move_on():
                return self.move([each for each in tensors if self.must_go(each)])
            cause = str(error).removeprefix("offload_path=").partition(". Choose")[0]
            self._building.notices.say("building", f"The model is built in memory, as {cause}.")
            self._room = math.inf
            return []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_copy = function in _COPYING and type(result) is Tensor and result.is_cpu and not result.requires_grad
        if is_copy and result is not args[0] and is_on_file(args[0]):
            self.move([result])
        return result
