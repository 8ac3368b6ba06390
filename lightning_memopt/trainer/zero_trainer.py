"""Gives the Trainer's callbacks and evaluation loops the full weights that they expect under ZeRO."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_memopt._compat.lightning import Trainer, after_last_evaluation_batch
from lightning_memopt.parallel.data.deepspeed import weights
from lightning_memopt.parallel.data.deepspeed.zero import Zero
from lightning_memopt.trainer import stock_callbacks


@contextmanager
def adapted(trainer: Trainer, zero: Zero) -> Iterator[None]:
    def run_example(forward: Callable[[], Any]) -> Any:
        output = zero.evaluation_step(forward)
        zero.finish_evaluation()
        return output

    with ExitStack() as stack:
        stack.enter_context(
            stock_callbacks.averaging_whole_weights(trainer, lambda changed: zero.gathered(changed=changed))
        )
        if zero.settings.stage == 3:
            true_shapes = partial(weights.true_shapes, trainer.lightning_module)
            stack.enter_context(stock_callbacks.summarizing(trainer, run_example, true_shapes))
            stack.enter_context(after_last_evaluation_batch(trainer, zero.finish_evaluation))
        yield
