"""Saves and restores what Lightning does not, so that a resumed run goes on as the unbroken one does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Stage, Trainer, TrainingLoop
from lightning_memopt.device.random import RandomState, keeping_random_state, random_state, set_random_state
from lightning_memopt.errors import CheckpointError, MemOptError
from lightning_memopt.session import Session
from lightning_memopt.trainer import verifying
from lightning_memopt.trainer.accumulation import Window
from lightning_memopt.trainer.data.position import DataPosition
from lightning_memopt.trainer.data.state import States, global_streams, set_global_streams
from lightning_memopt.trainer.metrics import Metrics
from lightning_memopt.waiting import waiting


@dataclass(frozen=True)
class _Record:
    """What one rank has to save."""

    progress: dict[str, Any]
    data: dict[str, Any] | None
    metrics: dict[str, Any]
    random: RandomState | None  # None for the streams as they are
    lost: int  # batches that are neither in the gradients nor to be run again


class Progress:
    """Follows one `fit`. A tensor-parallel group shares its data and its random streams."""

    def __init__(self, trainer: Trainer, session: Session, on_gradients: Callable[[], None]) -> None:
        job = session.job
        self._trainer, self._ranks, self._notices, self._device = trainer, job.ranks, job.notices, job.device
        self._obstacle = lightning.obstacle_to(lightning.DATA_POSITION, trainer)
        self._loop = TrainingLoop(trainer)
        self._data = DataPosition(self._loop, job.ranks.data, job.notices)
        self._metrics = Metrics(trainer, job.ranks.data)
        self.window, self._on_gradients = Window(trainer, self._loop, session), on_gradients
        self._loaded_in: dict[str, tuple[int, States]] = {}  # the epoch of each kind of loader, and the streams
        self._before_loading: States = {}
        self._before_validation: tuple[RandomState, dict[str, Any], dict[str, Any]] | None = None
        self._saved: dict[str, Any] | None = None  # until the loop goes on from it
        self._has_begun = False
        self._at_the_end: dict[bool, _Record] = {}
        self._failure_at_the_end: str | None = None

    def following(self) -> AbstractContextManager[None]:
        if self._obstacle:
            return nullcontext()
        return self._loop.following(self._data, self._track, self._loading, self._validating, self._before_run)

    def _track(self, loaders: list[Any]) -> None:
        self._note_draws("training")  # before the first pass draws too
        self._data.track(loaders, is_paused=not self._has_begun and (self._loop.is_loading or bool(self._saved)))

    @contextmanager
    def _loading(self, kind: str) -> Iterator[None]:
        self._loaded_in[kind] = self._trainer.current_epoch, {}
        self._before_loading = global_streams()
        yield
        self._note_draws(kind)

    def _note_draws(self, kind: str) -> None:
        """Making a loader may draw, as to split a dataset at random."""
        before, self._before_loading, after = self._before_loading, {}, global_streams()
        self._loaded_in[kind][1].update({name: text for name, text in before.items() if text != after[name]})

    @contextmanager
    def _validating(self) -> Iterator[None]:
        self._before_validation = RandomState(), self._metrics.states(), self._other_data()
        yield
        self._before_validation = None  # and not after an exception, which may be followed by a save

    def _other_data(self) -> dict[str, Any]:
        return {"loaded_in": dict(self._loaded_in), "validation": self._data.of_validation()}

    def end(self) -> None:
        """Notes the position before Lightning lets go of its loaders, for a checkpoint that follows `fit`."""
        if not self._obstacle:
            cases = {False, self.window.has_gradients and not self.window.is_torn}
            try:
                self._at_the_end = {has_gradients: self._record(has_gradients) for has_gradients in cases}
            except Exception as error:  # it must not hide the error that has ended the run
                self._failure_at_the_end = repr(error)
            self._data.close()

    # Saving

    def as_saved(self, keep: Callable[[Tensor], Tensor], *, has_gradients: bool) -> dict[str, Any]:
        """Returns the entries for a checkpoint. Every rank must call it, and only the first gets the gradients."""
        ranks = self._ranks
        if self._obstacle:
            return {"random_states": ranks.gather_replicas(random_state(self._device))}
        is_waiting, is_torn = ranks.world.highest([self.window.has_gradients, self.window.is_torn])
        has_gradients = bool(has_gradients and is_waiting and not is_torn)
        with ranks.failing_together():
            if failure := self._failure_at_the_end:
                raise CheckpointError(f"The position in the data was lost as `fit` ended: {failure}")
            ended = self._at_the_end
            record = ended.get(has_gradients, ended[False]) if ended else self._record(has_gradients)
        if record.lost:
            self._notices.say("window", f"This checkpoint lacks the gradients of the last {record.lost} batches.")
        streams = record.random.as_saved(self._device) if record.random else random_state(self._device)
        random_states, data, metrics = zip(*ranks.gather_replicas((streams, record.data, record.metrics)), strict=True)
        by_rank = {"random_states": random_states, "metrics": metrics} | ({"data": data} if all(data) else {})
        entries = {name: list(values) for name, values in by_rank.items()}
        gradients = self.window.gradients(keep) if has_gradients else {}
        return entries | {"progress": record.progress, "gradients": gradients if ranks.rank == 0 else {}}

    def _record(self, has_gradients: bool) -> _Record:
        """A batch that has only begun is saved as not begun. So is an accumulation window without its gradients."""
        loop, trainer, saved = self._loop, self._trainer, self._saved
        progress = loop.place()
        earlier_state = self._before_validation if progress["stage"] == Stage.VALIDATION else None
        random, states, other_data = earlier_state or (None, self._metrics.states(), self._other_data())
        if saved and "progress" in saved:  # this run has done nothing yet
            progress |= {key: saved["progress"][key] for key in ("stage", "hooks_left")}
            with keeping_random_state():
                self._restore_random_streams()
                random = RandomState()
        accumulated, back, data = self.window.batches, 0, None
        if loop.has_data and not self._data.is_paused:
            is_in_batch = self._data.is_in_batch and progress["stage"] == Stage.NOTHING
            if accumulated and not has_gradients and accumulated + is_in_batch <= self._data.reach():
                back = accumulated
            data, earlier = self._data.as_saved(min(back + is_in_batch, self._data.reach()))
            data |= other_data
            if earlier:
                random = earlier
                progress |= {"stage": Stage.NOTHING.value, "hooks_left": [], "is_last_batch": False}
        elif saved and len(saved.get("data", ())) == self._ranks.data.size:
            data = saved["data"][self._ranks.data.rank]
        progress |= {"back": back, "accumulated": accumulated * has_gradients, "accumulate": loop.accumulation}
        progress["stopped_before"] = [trainer.max_epochs, trainer.max_steps] if loop.has_stopped_early() else None
        lost = 0 if has_gradients or back else accumulated
        return _Record(progress, data, self._metrics.as_saved(states), random, lost)

    # Restoring

    def resume_from(self, section: Mapping[str, Any]) -> None:
        """Keeps `section` until training begins. It is the checkpoint's `memopt` entry, with `world_size` if known."""
        if self._obstacle:
            self._notices.say("data", f"{self._obstacle}. As in plain Lightning the loader starts over.")
        if not self._has_begun:  # else a tuner is undoing its trial
            self._saved = dict(section)

    def _before_run(self) -> None:
        loop, data, saved = self._loop, self._data, self._saved
        self._has_begun = self._has_begun or not saved
        if not saved:
            if data.is_paused:
                data.pause(False)
                data.go_on(None)
            return
        place = saved.get("progress") or loop.inferred_place()
        loop.settle(place, place.get("back", 0))
        gradients = saved.pop("gradients", {})
        is_in_epoch = loop.epoch == self._trainer.current_epoch or place["stage"] == Stage.EPOCH_END
        if "metrics" in saved:
            self._metrics.restore(saved["metrics"], is_in_epoch=is_in_epoch)
        if loop.is_over(place["stage"] if "progress" in saved else Stage.NOTHING):
            return
        purpose = None if self._ranks.rank else "the training loader to reach its saved position"
        with waiting(purpose), loop.accumulating_as_scheduled(), keeping_random_state():
            if self._restore_data(saved, place):
                place = place | {"stage": Stage.NOTHING}
            elif gradients:
                with verifying.as_read(self._trainer, self._ranks):
                    self.window.restore(gradients)
                self._on_gradients()
        self._has_begun = True
        # Raising a limit says that the user wants more.
        has_stopped = place.get("stopped_before") == [self._trainer.max_epochs, self._trainer.max_steps]

        def begin() -> None:
            self._restore_random_streams()
            self._saved = None
            self._trainer.should_stop |= has_stopped and bool(self._trainer.early_stopping_callbacks)

        loop.carry_on(place, begin, self._metrics.before_epoch_end, self._call_without_steps)

    def _call_without_steps(self, name: str, hook: Callable[..., None], *args: Any) -> None:
        """Lightning's own examples reduce a list there, which is empty now. To raise would fail every resume."""
        try:
            hook(*args)
        except MemOptError:
            raise
        except Exception as error:
            self._notices.say(
                name,
                f"{name} was due when the checkpoint was saved, and raised {error!r} after the resume. The run goes "
                "on without the rest of it. If it needs what the steps have gathered, keep that in the checkpoint.",
            )

    def _restore_data(self, saved: Mapping[str, Any], place: Mapping[str, Any]) -> bool:
        """Returns whether it has gone back to the start of an accumulation window, which the new batches do not fit."""
        loop, data, group = self._loop, self._data, self._ranks.data
        by_rank, own, back = saved.get("data"), None, 0
        loaded_in = by_rank[group.rank % len(by_rank)]["loaded_in"] if by_rank else {}
        if "training" not in loaded_in:
            loop.load_data("training", self._trainer.current_epoch)
        for kind, (epoch, streams) in sorted(loaded_in.items()):
            if kind == "training" or self._trainer.enable_validation:
                set_global_streams(streams)
                loop.load_data(kind, epoch, is_stale=self._loaded_in.get(kind, (epoch,))[0] != epoch)
        if by_rank:
            data.restore_validation(by_rank[group.rank % len(by_rank)]["validation"])
        if not loop.has_data:
            return False
        data.pause(False)
        with self._ranks.failing_together():
            if not by_rank:
                if "progress" not in saved:
                    loop.load_first_ranks_states()
                then = data.restore_by_samples(saved)
            elif data.fits(by_rank):
                then, now = data.scale_of(by_rank)
                is_aligned = then * place["accumulate"] == now * loop.accumulation
                is_aligned &= place["accumulated"] * then % now == 0
                back = 0 if is_aligned else place["accumulated"]
                own, then = data.restore(by_rank, back), data.knows_batch_size(by_rank) * then * place["accumulate"]
            else:
                then = None
                data.start_over("this run has other data")
        if then and then != (now := data.samples_per_batch * loop.accumulation):
            self._notices.say(
                "global batch",
                f"The global batch changes from {then} samples a step to {now}. To keep it, change the batch size "
                "or `accumulate_grad_batches`.",
            )
        data.go_on(own)
        return own is None and back > 0

    def _restore_random_streams(self) -> None:
        streams, data = (self._saved or {}).get("random_states", []), self._ranks.data
        if len(streams) == data.size:
            set_random_state(streams[data.rank], self._device)
