"""The interface of a backend for data parallelism, as one device and DistributedDataParallel implement it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import broadcast_together
from lightning_memopt._notices import Notices
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.errors import CheckpointError, ConfigurationError
from lightning_memopt.parallel import state
from lightning_memopt.parallel.data.settings import Training, ZeroSettings
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import Copies, is_placeholder
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, local_of
from lightning_memopt.parallel.tensor.weights import Splits

StepKind = Literal["training", "evaluation", "prediction"]
Gathering = Callable[[nn.Module], AbstractContextManager[None]]

_NORM_CHUNK = 1 << 20


@dataclass
class Job:
    """Holds what stays the same throughout a run, whichever backend serves it."""

    model: nn.Module
    training: Training
    ranks: Ranks
    device: torch.device
    splits: Splits
    copies: Copies
    notices: Notices
    scratch: Path  # a local folder with room for full tensors
    room: Callable[[torch.device], int]  # how many bytes a rank may take there for them
    process_group: Callable[[], AbstractContextManager[None]]  # provides one on a single device

    def host_room(self, *, in_memory: bool = True) -> Callable[[Tensor], Tensor]:
        """Returns a function that copies a full tensor to the host, or to a mapped file if memory is short."""
        spill = Spill(self.scratch, in_memory * self.room(torch.device("cpu")))

        def keep(tensor: Tensor) -> Tensor:
            try:
                return spill.keep(tensor)
            except CheckpointError as error:  # the trained weights must not be lost over it
                self.notices.say("spill", f"{error}. The full model is kept in memory instead.")
                return tensor.to("cpu", copy=True)

        return keep

    def require_values(self, weight: nn.Parameter) -> None:
        """An assignment to `.data` is the one use of a sharded tensor that PyTorch lets nobody intercept."""
        if type(weight) is nn.Parameter and is_placeholder(weight):
            raise ConfigurationError(
                f"A sharded tensor was assigned to the `.data` of {state.weight_names(self.model).get(weight)}, which "
                "is full. Write `weight.data.copy_(tensor)` instead of `weight.data = tensor`."
            )


@dataclass(frozen=True)
class ShardedSave:
    """Asks each rank to write its shards into a new folder. `checkpoint` has the Parameters themselves."""

    checkpoint: Mapping[str, Any]
    optimizers: Sequence[Optimizer]
    folder: Path
    destination: Path  # what the folder will become, for messages
    token: str  # the same on all ranks, and different for each save


class Update(Protocol):
    """Is the training loop's side of one optimizer step."""

    number: int
    scaler: torch.amp.GradScaler | None

    def run(self, closure: Callable[[], Any]) -> Any:
        """Takes the step as the loop would by itself, on gradients that are in `.grad`."""

    def run_hooks(self) -> None:
        """Calls the hooks that come between the closure and the update, and with them the clipping."""

    def users_gradient_hooks(self) -> dict[str, str]:
        """Returns the user's hooks that may read `.grad`: the name of each, by its class and name."""


class DataParallel:
    """Keeps the full model on every rank, and leaves the gradients to the training loop's DDP wrapper.

    A backend that shards overrides what it must. Every rank must call each method, unless it says otherwise.
    """

    name: str | None = None
    needs_same_graph = False  # whether all ranks must get their gradients in one order
    is_repeatable = True  # whether a step on one device that has failed can be taken back
    gathering: Gathering | None = None  # a context that a block must run in, also when it is recomputed

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        self.settings, self.job = settings, job
        self.limits: list[str] = []  # what the report should say is not sharded
        self._buffers_are_due = True

    # Setting up

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the code that builds the model."""
        return nullcontext()

    def shard(self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Takes over the model and its optimizers, which keep their Parameter objects."""

    def follow(self, optimizers: Sequence[Optimizer]) -> str | None:
        """Adapts to weights and optimizers that have changed since the last batch, or says why it cannot."""
        return None

    def shard_copy(self, copy: nn.Module) -> bool:
        """Shards a deep copy of the model that is never run, such as an average. Returns whether it has."""
        return False

    def stream(self, tensors: Iterable[Tensor]) -> None:
        """Offers tensors that the model does not own, such as a callback's copy of it, to the files of the state."""

    def keep_at_most(self, resident: int) -> None:
        """Lowers `ZeroSettings.resident`, if the backend can during a run."""

    def close(self, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless its weights are sharded and the ranks are no longer `in_step`."""

    # Steps

    def forward(self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool) -> Any:
        return step()

    def backward(self, loss: Tensor, *, accumulating: bool) -> AbstractContextManager[None]:
        """Surrounds a backward pass whose gradients count."""
        return nullcontext()

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], update: Update, **kwargs: Any) -> Any:
        return update.run(closure)

    def pause(self) -> None:
        """Comes before a collective of the user's: a rank that has entered one cannot help another gather weights."""

    def finish_evaluation(self) -> None:
        """Comes after this rank's last batch, while others may have more."""

    def suspended(self) -> AbstractContextManager[None]:
        """Within this context, which a rank may enter alone, modules do not gather their weights."""
        return nullcontext()

    def _sync_buffers(self, kind: StepKind, *, accumulating: bool) -> None:
        """Broadcasts them when DDP would: before a forward that follows a synchronized training step."""
        job = self.job
        is_due = self._buffers_are_due and job.training.broadcast_buffers and job.ranks.size > 1
        if is_due and (buffers := list(job.model.buffers())):
            with torch.no_grad():
                broadcast_together(buffers)
        self._buffers_are_due = kind == "training" and not accumulating

    # Gradients

    def grad_norm(self, weights: Iterable[nn.Parameter]) -> Tensor:
        """Returns the 2-norm of the full gradient, in which a weight that ranks replicate counts once."""
        job, weights = self.job, list(weights)
        with job.splits.seals.lifted():
            gradients = [each.grad for each in weights if each.grad is not None and not job.splits.is_copy(each)]
        if job.ranks.tensor.size == 1 and not any(isinstance(each, ShardedTensor) for each in gradients):
            gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
            return nn.utils.get_total_norm(gradients)
        own = [each for each in gradients if isinstance(each, ShardedTensor) or job.ranks.data.rank == 0]
        return norm_over_ranks([local_of(gradient).detach() for gradient in own], job.ranks, job.device)

    def clip_by_norm(self, weights: Sequence[nn.Parameter], limit: float) -> None:
        factor = (limit / (self.grad_norm(weights) + 1e-6)).clamp(max=1)  # the formula of `clip_grad_norm_`
        gradients = [local_of(weight.grad).detach() for weight in weights if weight.grad is not None]
        factors = {device: factor.to(device) for device in {gradient.device for gradient in gradients}}
        for gradient in gradients:
            gradient.mul_(factors[gradient.device])

    def clip_by_value(self, weights: Sequence[nn.Parameter], limit: float) -> None:
        nn.utils.clip_grad_value_(weights, limit)

    # Full weights

    @property
    def has_sharded_weights(self) -> bool:
        return self.settings.shards_weights

    @contextmanager
    def gathered(self, *, fits: bool = True) -> Iterator[None]:
        """Within this context weights are full, and changes to them are kept. Unless they `fit`, it is only tried."""
        yield

    def held(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Returns the weights, gradients and optimizer state that this rank has besides those that users can see."""
        return [], [], []

    def offloaded_bytes(self) -> int:
        return 0

    # Checkpoints

    @property
    def writes_shards(self) -> bool:
        return False

    def before_saving(self) -> None:
        """Comes before the weights and the optimizers' state are read for a checkpoint."""

    def write_shards(self, save: ShardedSave) -> None:
        raise NotImplementedError

    def full_value(self, weight: nn.Parameter) -> Tensor:
        """Returns the weight as the data-parallel ranks hold it together."""
        return weight.detach()

    def saved_value(self, weight: nn.Parameter) -> Tensor:
        """Returns what a checkpoint should hold of it. Only the first data-parallel rank need get the values."""
        return self.full_value(weight)

    def load_optimizer(self, optimizer: Optimizer, saved: OptimizerState) -> None:
        state.load_state(optimizer, saved)

    def load_precise_weights(self, saved: Mapping[str, Any]) -> None:
        """Takes the digits of a checkpoint's weights that the model's dtype could not hold."""


def norm_over_ranks(shards: Sequence[Tensor], ranks: Ranks, device: torch.device) -> Tensor:
    """Returns the 2-norm of all ranks' shards together."""
    values = [shard.coalesce().values() if shard.is_sparse else shard for shard in shards]
    # In chunks: over a large tensor a CPU's float32 sum loses digits, and a float64 one needs a copy.
    chunks = [chunk for each in values for chunk in (each.reshape(-1).split(_NORM_CHUNK) if each.is_cpu else [each])]
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in chunks]
    square = torch.zeros((), dtype=torch.float64, device=device)
    for place in {norm.device for norm in norms}:
        square += torch.stack([norm for norm in norms if norm.device == place]).double().square().sum().to(device)
    if ranks.size > 1:
        dist.all_reduce(square)
    return square.sqrt().to(torch.promote_types(torch.get_default_dtype(), torch.float32))
