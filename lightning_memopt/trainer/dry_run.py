"""Traces a LightningModule's training step, and leaves no mark on it, on the Trainer or on a random stream."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._notices import first_line
from lightning_memopt.blocks.discovery import Selector, find_blocks
from lightning_memopt.errors import PlanningError
from lightning_memopt.planner.fake_tensors import FakeTensors
from lightning_memopt.planner.profile import Profile, profile_of
from lightning_memopt.planner.setting import Setting
from lightning_memopt.planner.state import ModelState, state_of
from lightning_memopt.planner.trace import Backward, trace_step
from lightning_memopt.trainer.data_position import keeping_random_state

_SILENCED = ("log", "log_dict", "print", "clip_gradients")


class DryRun:
    """Runs a module's training step on fake tensors. It uses no collective, so a rank can do so by itself."""

    def __init__(self, module: LightningModule, layers: Sequence[Selector] | None, setting: Setting) -> None:
        self.module, self._setting = module, setting
        self.blocks: dict[str, nn.Module] = find_blocks(module, layers)
        with self._staged():
            try:
                self._optimizers, self._schedulers = lightning.configured_optimizers(module)
            except Exception:  # it needs real weights; or it is broken, which the Trainer will find
                self._optimizers, self._schedulers = [], 0
            self.state: ModelState = state_of(module, self.blocks, self._optimizers, setting)

    @contextmanager
    def own_optimizers(self) -> Iterator[list[Optimizer]]:
        """Yields new optimizers over the fake weights that the model has within this context."""
        with self._staged():
            yield lightning.configured_optimizers(self.module)[0]

    def profile(self, batch: Any, parts: int = 1) -> Profile:
        """Returns the memory profile of a step on `batch`, or on the first of `parts` equal micro-batches of it."""
        failure = None
        # The step may branch on its loss, or read logits that have no values to be put off.
        for is_chunked in dict.fromkeys([self._setting.chunked_loss, False]):
            for guess in (False, True):
                try:
                    return self._profile(batch, parts, replace(self._setting, chunked_loss=is_chunked), guess)
                except Exception as error:
                    failure = failure or error
        assert failure
        cause = first_line(failure)[:200]
        raise PlanningError(
            f"`training_step` could not be traced on tensors without values ({type(failure).__name__}: {cause})"
        ) from failure

    def _profile(self, batch: Any, parts: int, setting: Setting, guess: bool) -> Profile:
        with self._staged() as fakes:
            if (original := batch) is (batch := fakes.copy_of(batch)) and batch_tensors(original):
                raise PlanningError("the batch cannot be copied")
            _keep_first_rows(batch, parts)
            batch_bytes = sum(tensor.nbytes for tensor in batch_tensors(batch))
            trace = trace_step(
                self.module, self.blocks, lambda backward: self._step(batch, backward), fakes, setting, guess=guess
            )
        if not trace.gradients:
            raise PlanningError("no weight got a gradient")
        return profile_of(trace, setting, batch_bytes)

    def _step(self, batch: Any, backward: Backward) -> Tensor | None:
        module = self.module
        idle = [_Idle(optimizer) for optimizer in self._optimizers]
        schedulers = [SimpleNamespace(step=_nothing, get_last_lr=lambda: [0.0]) for _ in range(self._schedulers)]
        vars(module).update(
            manual_backward=backward,
            optimizers=lambda *_, **__: idle[0] if len(idle) == 1 else idle,
            lr_schedulers=lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
            toggle_optimizer=_nothing,
            untoggle_optimizer=_nothing,
        )
        output = lightning.call_training_step(module, batch)
        if not module.automatic_optimization:
            return None
        return output if output is None or isinstance(output, Tensor) else output["loss"]

    @contextmanager
    def _staged(self) -> Iterator[FakeTensors]:
        module, fakes = self.module, FakeTensors(self._setting.dtype)
        with ExitStack() as stack:
            stack.enter_context(keeping_random_state(module.trainer.strategy.root_device))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(fakes.within(module, {id(module.trainer): _quiet(module.trainer)}))
            stack.enter_context(lightning.as_if_on_cpu(module))
            vars(module).update(dict.fromkeys(_SILENCED, _nothing))
            yield fakes


def batch_tensors(batch: Any, depth: int = 6) -> list[Tensor]:
    """Returns the tensors in a batch, even if it is an object of the user's own class."""
    if isinstance(batch, Tensor) or not depth:
        return [batch] * isinstance(batch, Tensor)
    if not isinstance(batch, list | tuple):
        batch = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    return [tensor for member in batch for tensor in batch_tensors(member, depth - 1)]


def batch_size_of(batch: Any) -> int:
    return next((len(tensor) for tensor in batch_tensors(batch) if tensor.ndim), 1)


def _keep_first_rows(batch: Any, parts: int) -> None:
    size = batch_size_of(batch)
    for tensor in batch_tensors(batch):
        if tensor.shape[:1] == (size,):
            tensor.resize_(-(-size // parts), *tensor.shape[1:])


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Quiet:
    """Reads through to an object, but for the given attributes."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


def _quiet(trainer: Trainer) -> _Quiet:
    """Returns a view of the Trainer that writes nothing, waits for no rank, and opens no data to count steps."""

    def own(value: Any, *args: Any, **kwargs: Any) -> Any:
        return value

    def gathered(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.stack([tensor] * trainer.world_size) if trainer.world_size > 1 else tensor

    collectives = dict.fromkeys(("broadcast", "reduce", "reduce_boolean_decision"), own)
    strategy = _Quiet(trainer.strategy, barrier=_nothing, all_gather=gathered, **collectives)
    loggers = [lightning.package_of(trainer).loggers.logger.DummyLogger() for _ in trainer.loggers]
    logging = {"loggers": loggers, "logger": next(iter(loggers), None), "log_dir": trainer.default_root_dir}
    return _Quiet(trainer, strategy=strategy, save_checkpoint=_nothing, estimated_stepping_batches=1000, **logging)


class _Idle(Optimizer):
    """Replaces an optimizer under manual optimization, and updates nothing. The update is predicted separately."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups = [dict(group) for group in optimizer.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass

    def step(self, closure: Any = None, **kwargs: Any) -> Any:
        return closure() if closure else None
