"""The logical state: what a checkpoint means, whatever its layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lightning_memopt.checkpoint import configs
from lightning_memopt.checkpoint.checksums import Checksums
from lightning_memopt.checkpoint.plain import Simplifier, classes_in, loaded, mapped
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.torch_reader import is_tensor

OWN_KEY, LOST_OBJECTS = "memopt", "lost_objects"

# The keys of a group that say how an optimizer computes, which is for each run to choose.
IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


@dataclass
class OptimizerState:
    """An optimizer's `state_dict`, with parameter names for positions.

    In `state[name]`, what has an element for each of the parameter's is a `StoredTensor`. Step counts and other
    scalars are themselves.
    """

    groups: list[dict[str, Any]]
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    has_names: bool = True  # else the names are "#0", "#1" and so on: plain Lightning stores only positions
    caveats: list[str] = field(default_factory=list)  # sentences on settings that could not be read

    @property
    def names(self) -> list[list[str]]:
        return [group["params"] for group in self.groups]

    def tensors(self) -> Iterator[StoredTensor]:
        for entries in self.state.values():
            yield from (value for value in entries.values() if isinstance(value, StoredTensor))

    def renamed(self, rename: Callable[[str], str | None]) -> "OptimizerState":
        """`None` drops a parameter."""
        if not self.has_names:
            return self
        groups = [
            {**group, "params": list(dict.fromkeys(filter(None, map(rename, group["params"]))))}
            for group in self.groups
        ]
        return replace(
            self, groups=groups, state={new: own for name, own in self.state.items() if (new := rename(name))}
        )


@dataclass
class LogicalState:
    """Named, whole, unpadded tensors that are read on demand, and what goes with them.

    Attributes:
        format: The layout that it was read from.
        weights: Parameters and buffers. Tied names map to equal objects.
        optimizers: Empty if the checkpoint has no optimizer state.
        trainer: The rest of a Lightning checkpoint, or the client state of another writer.
        step: Optimizer steps taken, if known.
        topology: Such as `world_size` and `zero_stage`, where known.
        absent: Weights that the model had and the files do not.
        extra_state: Entries of the state dict that are no tensors.
        unknown_objects: By key of `trainer`, the classes of pickled objects that were replaced by their names.
        unread_optimizer: Why optimizer state that the files hold cannot be given to the parameters.
        caveats: Sentences on what the reader has left out, or has had to choose.
    """

    format: str
    weights: dict[str, StoredTensor]
    optimizers: list[OptimizerState] = field(default_factory=list)
    trainer: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    topology: dict[str, int] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    extra_state: dict[str, Any] = field(default_factory=dict)
    unknown_objects: dict[str, list[str]] = field(default_factory=dict)
    unread_optimizer: str | None = None
    caveats: list[str] = field(default_factory=list)
    _as_read: Any = field(default=None, repr=False, compare=False)  # `trainer`, `extra_state` and the optimizers
    _configs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # entries of `trainer`, as read
    _classes_in_configs: list[str] = field(default_factory=list, repr=False, compare=False)  # besides OmegaConf's
    _checksums: Checksums = field(default_factory=Checksums, repr=False, compare=False)

    @classmethod
    def of(cls, format: str, state_dict: Mapping[str, Any], trainer: Mapping[str, Any], **rest: Any) -> "LogicalState":
        """From what was unpickled."""
        weights = {str(name): value for name, value in state_dict.items() if isinstance(value, StoredTensor)}
        extra_state = {str(name): value for name, value in state_dict.items() if str(name) not in weights}
        state = cls(format, weights, trainer=dict(trainer), extra_state=extra_state, **rest)
        if state.step is None and type(state.trainer.get("global_step")) is int:
            state.step = state.trainer["global_step"]
        return state

    def _simplify(self) -> None:
        """Turns the stand-ins for pickled objects, as a reader leaves them, into plain data."""
        optimizers = [(optimizer.groups, optimizer.state) for optimizer in self.optimizers]
        self._as_read = trainer, extra_state, _ = dict(self.trainer), self.extra_state, optimizers
        self.extra_state = Simplifier()(self.extra_state)
        for optimizer in self.optimizers:
            optimizer.groups, optimizer.state = Simplifier()((optimizer.groups, optimizer.state))
        self._configs, self._classes_in_configs = configs.entries_with_configs(self.trainer)
        for key, value in self.trainer.items():
            self.trainer[key] = (simplify := Simplifier())(value)
            if simplify.unknown:
                self.unknown_objects[key] = list(simplify.unknown)
        entries = trainer | {"state_dict": extra_state, "optimizer_states": optimizers}
        needed = {key: classes_in(value) for key, value in entries.items() if configs.is_needed(key, trainer)}
        if lost := {key: classes for key, classes in needed.items() if classes}:  # so no run resumes what is merged
            section = self.trainer.get(OWN_KEY, {})
            self.trainer[OWN_KEY] = section | {LOST_OBJECTS: section.get(LOST_OBJECTS, {}) | lost}

    @property
    def ties(self) -> dict[str, str]:
        """Each alias, with the first name of the same tensor."""
        first: dict[StoredTensor, str] = {}
        owners = {name: first.setdefault(tensor, name) for name, tensor in self.weights.items() if tensor.numel}
        return {name: owner for name, owner in owners.items() if name != owner}

    @property
    def all_caveats(self) -> list[str]:
        return [*self.caveats, *(caveat for optimizer in self.optimizers for caveat in optimizer.caveats)]

    @property
    def unread_weights(self) -> list[str]:
        """Tensors of a kind that only unpickling restores, such as sparse or quantized ones."""
        return [name for name, value in self._as_read[1].items() if is_tensor(value)] if self._as_read else []

    @property
    def other_tensors(self) -> list[str]:
        """The keys of `trainer` that may hold weights too, such as a moving average."""
        found: dict[str, None] = {}

        def note(key: str, value: Any) -> None:
            if (
                isinstance(value, StoredTensor)
                and (value.shape or value.requires_grad)
                and value.dtype.is_floating_point
            ):
                found[str(key)] = None

        for key in self.trainer:
            mapped(self.trainer[key] if key not in (OWN_KEY, "loops") else None, partial(note, key))
        return list(found)

    def tensors(self) -> Iterator[StoredTensor]:
        """Every weight and moment, each tie once."""
        yield from dict.fromkeys(self.weights.values())
        for optimizer in self.optimizers:
            yield from optimizer.tensors()


def step_count(value: Any) -> torch.Tensor:
    """As PyTorch's optimizers keep it. Others use an int, or a vector of one element."""
    if isinstance(value, StoredTensor) and value.numel != 1:
        raise ValueError("a step count is not a number")
    return torch.tensor(float(loaded(value)), dtype=torch.float32, device="cpu")


def steps_taken(optimizers: Sequence[OptimizerState]) -> int | None:
    """Adds up the optimizers' steps, as Lightning's `global_step` does."""
    counts = [[entries["step"] for entries in saved.state.values() if "step" in entries] for saved in optimizers]
    return sum(int(max(map(step_count, steps))) for steps in counts if steps) if any(counts) else None
