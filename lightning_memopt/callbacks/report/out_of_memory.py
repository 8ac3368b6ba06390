"""Says what held the memory when an allocation failed."""

from lightning_memopt.callbacks.report.findings import Failure
from lightning_memopt.callbacks.report.timeline import highest_of
from lightning_memopt.callbacks.report.tracker import Tracker
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import first_line


def examine(watch: Tracker, error: BaseException) -> Failure:
    """Closes the watch and describes the failure, while the traceback still holds most of what the step held."""
    trainer, recording = watch.trainer, watch.recording
    watch.close()
    message = ": ".join(filter(None, [type(error).__name__, first_line(error)]))
    if recording:
        points = recording.timeline.points
        place = f"{points[-1].place}, in step {trainer.global_step}"
        return Failure(message, place, highest_of(points).memory)
    if trainer.evaluating or trainer.sanity_checking or trainer.predicting:
        return Failure(message, "evaluation", watch.held_now(), in_evaluation=True)
    return Failure(message, "set-up" if watch.baseline is None else f"step {trainer.global_step}", watch.held_now())


def breakdown(watch: Tracker, failure: Failure) -> str:
    who = f"Rank {watch.trainer.global_rank}" if watch.trainer.world_size > 1 else "The process"
    return (
        f"Out of memory in {failure.place}. {who} held {size(failure.held.total)} "
        f"of {size(device_of(watch.device).capacity())}: {failure.held}."
    )
