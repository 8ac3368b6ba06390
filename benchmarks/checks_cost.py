"""What the checks of the engine and of recompute add to a steady step, and to the first one.

python -m benchmarks.checks_cost
python -m benchmarks.checks_cost --models small --steps 50

The cost is less than the noise between two runs, so a clock runs in the checks themselves.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks import models, step
from benchmarks.harness import WARM_UP_STEPS, LanguageModel, bare_trainer, join_ranks, print_table
from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks import captured
from lightning_memopt.blocks.parity import ParityCheck
from lightning_memopt.blocks.recompute import replay
from lightning_memopt.blocks.recompute.fingerprint import Fingerprint
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.engine import gradients

MODELS = models.MODELS | {"small": (lambda: LanguageModel(step.network("small")), step.MODELS["small"])}
SETTINGS = [("ort", "off"), ("ort", "layer"), ("torch", "layer")]
PARTS = ("rewinding", "fingerprints", "gradients")


class Clock(L.Callback):
    """Charges each moment of a step to the innermost part that is running."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = []
        self._running, self._since = ["model"], time.perf_counter()
        self._seconds: Counter[str] = Counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self._seconds, self._since = Counter(), time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self._charge()
        self.steps.append(self._seconds)

    def _charge(self) -> None:
        now = time.perf_counter()
        self._seconds["parity" if "parity" in self._running else self._running[-1]] += now - self._since
        self._since = now

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        self._charge()
        self._running.append(name)
        try:
            yield
        finally:
            self._charge()
            self._running.pop()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.part(name):
                return function(*args, **kwargs)

        return call

    def installed(self) -> ExitStack:
        stack, rewound, guarded = ExitStack(), Snapshot.rewound, gradients.Differentiable.__call__

        @contextmanager
        def timed_rewound(snapshot: Snapshot) -> Iterator[None]:
            with self.part("rewinding"), rewound(snapshot), self.part("model"):
                yield

        def timed_guard(graph: Any, compiled: Any, *args: Any) -> Any:
            return self.timed("gradients", guarded)(graph, self.timed("model", compiled), *args)

        stack.enter_context(mock.patch.object(Snapshot, "rewound", timed_rewound))
        stack.enter_context(mock.patch.object(gradients.Differentiable, "__call__", timed_guard))
        for name, owner, attributes in (
            ("rewinding", Snapshot, ["__init__", "forget_constants"]),
            ("rewinding", captured, ["RandomState", "_obstacle"]),
            ("fingerprints", Fingerprint, ["__init__", "differs_from"]),
            ("fingerprints", replay.RecordedCall, ["prepare"]),
            ("gradients", gradients._Call, ["begin_backward"]),
            ("parity", ParityCheck, ["objection"]),
        ):
            for attribute in attributes:
                stack.enter_context(mock.patch.object(owner, attribute, self.timed(name, getattr(owner, attribute))))
        return stack


def measure(name: str, engine: str, recompute: str, steps: int) -> list[str]:
    (build, shape), clock = MODELS[name], Clock()
    strategy = MemOptStrategy(engine=engine, recompute=recompute, strict=engine == "ort")
    batches = DataLoader(list(torch.randint(1000, (WARM_UP_STEPS + steps, *shape))), batch_size=None)
    with clock.installed():
        bare_trainer(accelerator="cpu", strategy=strategy, max_epochs=1, callbacks=[clock]).fit(build(), batches)

    def median(figure: Callable[[Counter[str]], float]) -> float:
        return statistics.median(map(figure, clock.steps[WARM_UP_STEPS:]))

    def share(parts: tuple[str, ...], seconds: Counter[str]) -> float:
        return sum(seconds[part] for part in parts) / seconds.total()

    shares = [f"{median(partial(share, parts)):.2%}" for parts in (*((part,) for part in PARTS), PARTS)]
    return [name, engine, recompute, f"{1e3 * median(Counter.total):.0f}", *shares, f"{clock.steps[0]['parity']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["GPT-2", "Llama", "small"])
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    join_ranks(0, 1, 0)
    header = ["Model", "Engine", "Recompute", "Step (ms)", *map(str.capitalize, PARTS), "Together", "Parity checks (s)"]
    print_table([header, *(measure(name, *setting, args.steps) for name in args.models for setting in SETTINGS)])


if __name__ == "__main__":
    main()
