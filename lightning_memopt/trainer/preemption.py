"""Stops a `fit` that is signalled to: on all ranks together, between two steps, and with a checkpoint."""

import os
import signal
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import has_plain_memory, version_of
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.zero.interface import Activity
from lightning_memopt.session import Session
from lightning_memopt.waiting import announcing

_LONGEST_WINDOW = 256  # batches that manual optimization is taken to accumulate, at most


class RestartPoints(ABC):
    """Marks a callback that saves what a restarted job carries on from, in place of `last` and the HPC files."""

    @abstractmethod
    def is_due(self) -> bool:
        """Returns whether to save without a signal. All ranks save if any returns True."""

    @abstractmethod
    def save(self, trainer: Trainer, *, stopping: bool) -> None: ...


class _ManualUpdates:
    """Tells when manual optimization is between two updates. Lightning counts only the steps of its own wrappers."""

    def __init__(self, trainer: Trainer) -> None:
        self._optimizers = [each for each in trainer.optimizers if isinstance(each, torch.optim.Optimizer)]
        self._weights = [weight for optimizer in self._optimizers for weight in weights_of(optimizer)]
        self._versions: list[int] | None = []  # until an optimizer has been seen to step
        self._trainer, self._has_stepped = trainer, False
        self._step: int | None = None  # a checkpoint is yet to set it
        self._batches = 0  # since the latest update

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_post_hook(self._note_step))
            yield

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def is_accumulating(self) -> bool:
        """Call it after each batch."""
        has_updated = self._has_stepped or self._step not in (None, self._trainer.global_step)
        self._step, self._has_stepped = self._trainer.global_step, False
        if has_updated:
            self._versions = None
        elif self._versions is not None:  # the module may update its weights by other means
            before, self._versions = self._versions, list(map(version_of, self._weights))
            has_updated = not self._weights or before not in ([], self._versions)
        self._batches = 0 if has_updated else self._batches + 1
        return 0 < self._batches < _LONGEST_WINDOW


class _Interrupted(BaseException):
    """Leaves a validation without its end, at which the metrics of a part of it would be acted on."""


class Preemption:
    """Notes a signal, and acts on it between steps. Lightning's handlers save in mid-step, which can deadlock."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._ranks, self._notices = session.job.ranks, session.job.notices
        self._terminate = self._requeue = False
        self._manual = None if trainer.lightning_module.automatic_optimization else _ManualUpdates(trainer)

    @property
    def _restart_points(self) -> list[RestartPoints]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]  # others while a tuner runs the loop
        return [callback for callback in callbacks if isinstance(callback, RestartPoints)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        if obstacle := lightning.obstacle_to(lightning.SIGNALS, self._trainer):
            self._notices.say(obstacle, f"{obstacle}. Lightning's own handlers stay in place.")
            yield
            return
        with (
            lightning.signal_handlers(self._trainer, terminate=self._note_terminate, requeue=self._note_requeue),
            lightning.between_batches(self._trainer, self._vote),
            self._manual.watching() if self._manual else nullcontext(),
        ):
            yield

    def watching_validation(self) -> AbstractContextManager[None]:
        if lightning.obstacle_to(lightning.SIGNALS, self._trainer):
            return nullcontext()
        votes = (partial(self._vote_in_validation, activity) for activity in sorted(Activity, reverse=True))
        return lightning.within_validation(self._trainer, self._validate, *votes)

    def _validate(self, validation: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if trainer.sanity_checking:
            return validation()
        ends = list(lightning.validation_end_hooks(trainer))
        before = self._checksums() if ends else []
        try:
            return validation()
        except _Interrupted:
            pass
        self._session.backend.serve_all_gathers(Activity.FINISHED)
        for end in ends:  # a hook may have put an average in the weights' place, for the time of the validation
            if not self._ranks.world.highest([not all(map(torch.equal, before, self._checksums()))])[0]:
                break
            end()
        lightning.leave_evaluation_mode(trainer)
        self._stop(requeue=self._requeue)

    def _checksums(self) -> Sequence[torch.Tensor]:
        from lightning_memopt.budget.undo import checksums_of

        weights = self._session.job.model.parameters()
        own: list[Any] = [shard.local if (shard := shard_of(each)) else each for each in weights]
        return checksums_of([each for each in own if has_plain_memory(each) and each.numel()])

    def _vote_in_validation(self, activity: Activity) -> None:
        """Ranks may have unequal numbers of batches. One that has run out votes on, until the others have too."""
        session = self._session
        while not self._trainer.sanity_checking:
            terminate, requeue, busiest = self._ranks.world.highest([self._terminate, self._requeue, activity])
            if busiest == Activity.WORKING and (terminate or requeue):
                self._requeue = bool(requeue)
                raise _Interrupted
            if busiest == activity:
                return
            if busiest == Activity.WORKING and session.settings.shards_weights:  # the others need its shards
                session.backend.forward(lambda: None, "evaluation", accumulating=False)

    def _note_terminate(self, *_: Any) -> None:
        self._terminate = True

    def _note_requeue(self, *_: Any) -> None:
        self._requeue = True

    def _vote(self, is_accumulating: bool) -> None:
        trainer = self._trainer
        if self._manual:
            is_accumulating &= self._manual.is_accumulating()
        is_due = any(points.is_due() for points in self._restart_points)
        votes = [self._terminate, self._requeue, is_due, is_accumulating]
        terminate, requeue, is_due, is_accumulating = map(bool, self._ranks.world.highest(votes))
        self._ranks.show_held_notices()
        if is_accumulating:
            return
        if terminate or requeue:
            self._stop(requeue=requeue)
        elif is_due:
            for points in self._restart_points:
                points.save(trainer, stopping=False)

    def _stop(self, *, requeue: bool) -> NoReturn:
        trainer = self._trainer
        for points in self._restart_points:
            points.save(trainer, stopping=True)
        if not self._restart_points:
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, lightning.package_of(trainer).callbacks.ModelCheckpoint) and callback.save_last:
                    lightning.save_last(trainer, callback)
            if requeue:  # not on SIGTERM: after `scancel`, the next job in this folder would resume from it
                trainer.save_checkpoint(trainer.strategy.broadcast(lightning.hpc_path(trainer)))
        trainer.strategy._checkpoints.finish()  # type: ignore[attr-defined]
        if requeue and trainer.is_global_zero and (failure := _requeue_job()):
            self._notices.say("requeue", f"The job is saved, but SLURM did not requeue it: {failure}")
        trainer.strategy.barrier()  # a launcher ends all ranks once one has exited
        lightning.stop_as_signalled(trainer)


def _requeue_job() -> str | None:
    """Asks SLURM to requeue this job, and returns what went wrong, if anything."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
    try:
        with announcing("SLURM to requeue the job"):  # which it does with a SIGTERM
            result = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return f"`scontrol` exited with {result.returncode}. {result.stderr.strip()}" if result.returncode else None


def shielding_workers(trainer: Trainer, loader: DataLoader[Any]) -> AbstractContextManager[Any]:
    """Makes the loader's workers outlive a signal to stop, until the context ends. That keeps no loader alive.

    SLURM and torchrun signal every process of a job, and a worker's death would end the rank before it saves.
    """
    stack = ExitStack()
    if lightning.obstacle_to(lightning.SIGNALS, trainer):
        return stack
    lightning.seed_workers(trainer, loader, trainer.global_rank)
    if not isinstance(shield := loader.worker_init_fn, _Shield):
        requeue = getattr(trainer.strategy.cluster_environment, "requeue_signal", None) or signal.SIGTERM  # type: ignore[attr-defined]
        from_terminal = {each for each in signal.Signals if each.name in ("SIGINT", "SIGHUP") and _is_handled(each)}
        shield = loader.worker_init_fn = _Shield(shield, {signal.SIGTERM, requeue, *from_terminal})
    shield.is_up.fill_(True)
    # At exit, Python ends the workers that are left with SIGTERM, and waits for them. A forked rank runs no `atexit`.
    stack.callback(Finalize(shield, shield.is_up.fill_, (False,), exitpriority=0))
    return stack


def _is_handled(number: int) -> bool:
    return callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler


class _Shield:
    """Makes a worker ignore signals while `is_up`, as its `worker_init_fn`.

    Blocking the signals would not do: they reach any thread that the worker has by then.
    """

    def __init__(self, initialize: Callable[[int], None] | None, signals: set[int]) -> None:
        self._initialize, self._signals = initialize, signals
        with torch.inference_mode(False):
            self.is_up = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()

    def __call__(self, worker: int) -> None:
        # A handler runs only on the main thread, which may be stuck. This thread hears of a signal regardless.
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        for number in self._signals:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._exit_once_down, args=(heard,), daemon=True).start()
        if self._initialize:
            self._initialize(worker)

    def _exit_once_down(self, heard: int) -> None:
        while os.read(heard, 1)[0] not in self._signals or self.is_up:
            pass
        os._exit(0)
