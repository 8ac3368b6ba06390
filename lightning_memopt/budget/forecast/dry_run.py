"""Traces a LightningModule's training step, and leaves no mark on it, on the Trainer or on a random stream."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._compat.torch import FakeTensor, without_fake_tracebacks
from lightning_memopt.blocks.discovery import Selector, find_blocks
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.budget.batches import batch_size_of, batch_tensors
from lightning_memopt.budget.forecast.fake_tensors import FakeTensors
from lightning_memopt.budget.forecast.recording import Abandoned
from lightning_memopt.budget.forecast.reduction import profile_of
from lightning_memopt.budget.forecast.trace import Backward, trace_step
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.budget.profile import Profile
from lightning_memopt.budget.state import state_of
from lightning_memopt.errors import PlanningError, summary

_SILENCED = ("log", "log_dict", "print", "clip_gradients")


class DryRun:
    """Runs a module's training step on fake tensors."""

    def __init__(self, module: LightningModule, layers: Sequence[Selector] | None, hardware: Hardware) -> None:
        self.module, self.hardware, self.blocks = module, hardware, find_blocks(module, layers)
        self.optimizers: list[Optimizer] = []  # over fake weights
        self._schedulers = 0
        with self._staged():
            with suppress(Exception):  # it may need real weights
                self.optimizers, self._schedulers = lightning.configured_optimizers(module)
            self.state = state_of(module, self.blocks, self.optimizers, hardware)

    def profile(
        self,
        batch: Any,
        *,
        blocks: Mapping[str, nn.Module] | None = None,
        hardware: Hardware | None = None,
        rows: int | None = None,
    ) -> Profile:
        """Returns the memory profile of a step on `batch`, or on one like it of that many `rows`."""
        failure, hardware = None, hardware or self.hardware
        # The step may branch on its loss, or read logits that have no values to be put off.
        for is_chunked in dict.fromkeys([hardware.chunked_loss, False]):
            for guess in (False, True):
                try:
                    own = replace(hardware, chunked_loss=is_chunked)
                    return self._profile(batch, rows, self.blocks if blocks is None else blocks, own, guess)
                except Abandoned as reason:
                    raise PlanningError(f"`training_step` would take too long to trace, as {reason}") from None
                except Exception as error:
                    failure = failure or error
        assert failure
        message = f"`training_step` could not be traced on tensors without values ({summary(failure)})"
        raise PlanningError(message) from failure

    def _profile(
        self, batch: Any, rows: int | None, blocks: Mapping[str, nn.Module], hardware: Hardware, guess: bool
    ) -> Profile:
        with self._staged() as fakes:
            if (original := batch) is (batch := fakes.copy_of(batch)) and batch_tensors(original):
                raise PlanningError("the batch cannot be copied")
            _resize(batch, rows)
            tensors, step = batch_tensors(batch), partial(self._step, batch)
            trace = trace_step(self.module, blocks, self.blocks.values(), step, fakes, hardware, guess=guess)
        if not trace.gradients:
            raise PlanningError("no weight got a gradient")
        return profile_of(trace, hardware, sum(tensor.nbytes for tensor in tensors))

    def _step(self, batch: Any, backward: Backward) -> Tensor | None:
        module = self.module
        idle = [_Idle(optimizer) for optimizer in self.optimizers]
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
        module, fakes = self.module, FakeTensors(self.hardware.dtype)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(Snapshot(module, (), {}, with_tensors=False).rewound())  # globals, random streams
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(without_fake_tracebacks())
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(fakes.within(module, {id(module.trainer): _quiet(module.trainer)}))
            stack.enter_context(lightning.as_if_on_cpu(module))
            vars(module).update(dict.fromkeys(_SILENCED, _nothing))
            yield fakes


def _resize(batch: Any, rows: int | None) -> None:
    """Cuts the batch short, or repeats its rows."""
    size = batch_size_of(batch)
    for tensor in {id(each): each for each in batch_tensors(batch)}.values() if rows else ():
        if rows and tensor.shape[:1] == (size,):
            tensor.resize_(rows, *tensor.shape[1:])
            if not isinstance(tensor, FakeTensor):
                tensor.copy_(tensor[torch.arange(rows) % size])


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
