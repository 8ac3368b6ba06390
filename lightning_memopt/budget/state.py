"""The sizes of a model's weights and of its optimizer's state."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import TorchDispatchMode, step_without_hooks, tensors_in
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.device import Accelerator
from lightning_memopt.device.random import keeping_random_state
from lightning_memopt.device.state_files import is_worth_a_file
from lightning_memopt.optim.fused import is_fusable
from lightning_memopt.optim.probe import is_known_as_elementwise, with_groups

_PROBE = (160, 144)  # some optimizers factor only matrices of at least 128 x 128


@dataclass(frozen=True)
class Update:
    """What an optimizer needs, in multiples of the weights that it steps. The defaults are Adam's."""

    state: float = 2
    temporaries: float = 2
    all_at_once: bool = False  # else it has temporaries for one weight at a time
    is_guess: bool = True
    is_elementwise: bool = True


@dataclass(frozen=True)
class ModelState:
    """In bytes, before ZeRO partitions anything."""

    weights: int  # with the buffers
    trainable: int
    element_size: int  # of the trainable weights
    largest_weight: int
    largest_block: int
    update: Update
    outside_blocks: int = 0  # of the weights
    small: int = 0  # the buffers, and the weights that are too small to go to a file
    small_trainable: int = 0


def state_of(
    model: nn.Module, blocks: Mapping[str, nn.Module], optimizers: Sequence[Optimizer], hardware: Hardware
) -> ModelState:
    """Without optimizers, the update is taken for Adam's."""
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    in_blocks = {weight for block in blocks.values() for weight in block.parameters()}
    with keeping_random_state():
        updates = [_update_of(optimizer, hardware) for optimizer in optimizers]
    return ModelState(
        weights=sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        trainable=sum(weight.nbytes for weight in trainable.values()),
        element_size=max((weight.element_size() for weight in trainable.values()), default=4),
        largest_weight=max((weight.nbytes for weight in model.parameters()), default=0),
        largest_block=max(
            (sum(weight.nbytes for weight in block.parameters()) for block in blocks.values()), default=0
        ),
        update=max(updates, key=lambda update: update.state, default=Update()),
        outside_blocks=sum(weight.nbytes for weight in model.parameters() if weight not in in_blocks),
        small=sum(each.nbytes for each in model.buffers()) + _small(model.parameters()),
        small_trainable=_small(trainable.values()),
    )


def _small(weights: Iterable[Tensor]) -> int:
    """Counts quantized weights too, which keep their own memory."""
    return sum(each.nbytes for each in weights if not (is_worth_a_file(each.nbytes) and each.is_floating_point()))


def _update_of(optimizer: Optimizer, hardware: Hardware) -> Update:
    """Watches a copy of the optimizer take two steps on a probe, on the GPU if it runs nowhere else."""
    update = _tried_on("cpu", optimizer, hardware)
    can_retry = update.is_guess and not hardware.is_on_host and Accelerator.count()
    return _tried_on(hardware.device, optimizer, hardware) if can_retry else update


def _tried_on(device: str, optimizer: Optimizer, hardware: Hardware) -> Update:
    group = optimizer.param_groups[0]
    has_chosen = (group.get("fused"), group.get("foreach")) != (None, None)
    on_cpu = hardware.is_on_host
    fuses = not hardware.is_plain and on_cpu and hardware.dtype is None and is_fusable(optimizer) and not has_chosen
    probe = torch.ones(_PROBE, dtype=torch.float32, device=device, requires_grad=True)
    probe.grad = torch.ones_like(probe)
    simplest: dict[str, Any] = {name: False for name in ("fused", "foreach", "capturable") if name in group}
    try:
        inner = with_groups(
            optimizer, [{**{key: copy.copy(group[key]) for key in group}, **simplest, "params": [probe]}]
        )
        step_without_hooks(inner)
        state = sum(value.nbytes for value in inner.state[probe].values() if isinstance(value, Tensor) and value.ndim)
        with _Temporaries() as made:
            step_without_hooks(inner)
    except Exception:  # it needs a closure or another device
        return Update()
    all_at_once = bool(group.get("foreach")) or (not on_cpu and "foreach" in group and not has_chosen)
    temporaries = 0 if fuses or group.get("fused") else min(made.most / probe.nbytes, 1 if all_at_once else 9)
    return Update(
        state / probe.nbytes,
        temporaries,
        all_at_once,
        is_guess=False,
        is_elementwise=is_known_as_elementwise(optimizer),
    )


class _Temporaries(TorchDispatchMode):
    """Finds the most bytes that the tensors made within it take at once."""

    def __init__(self) -> None:
        super().__init__()
        self.most = 0
        self._alive: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        operands = {each.untyped_storage() for each in tensors_in((args, kwargs))}
        self._alive.update({each.untyped_storage() for each in tensors_in(result)} - operands)
        self.most = max(self.most, sum(storage.nbytes() for storage in self._alive))
        return result
