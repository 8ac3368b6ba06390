"""Tells whether a command carries on the run that an earlier one began."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase

from lightning_memopt.cli.checking import leaves, references
from lightning_memopt.cli.inputs import Inputs
from lightning_memopt.cli.record import Record
from lightning_memopt.cli.settings import Settings, digest
from lightning_memopt.errors import listed

_NOT_OF_THE_RUN = ("run_dir", "ckpt_path", "trust_checkpoint", "optimized_metric")
# These leave a finished run finished.
_INCIDENTAL = ("trainer.devices", "trainer.num_nodes", "export_dir")
_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time*")
# A run may have to change these on the way, on other hardware say.
_ADJUSTABLE = (
    "strategy.*",
    "callbacks.*",
    "save_every_minutes",
    "*.batch_size",
    "*workers",
    "*cache_dir",
    "trainer.accelerator",
    "trainer.accumulate_grad_batches",
    "trainer.*val_*",
    "trainer.log*",
    "trainer.enable_*",
    "trainer.profiler*",
    "trainer.plugins*",
)
# A checkpoint has the weights and the random streams that these gave.
_OF_THE_START = ("seed", "model.pretrained", "model.checkpoint")


class Changes:
    """The settings and the files that differ."""

    def __init__(self, earlier: Record, settings: Settings, inputs: Inputs) -> None:
        self._old, self._new = (leaves(each, whole=settings.digests) for each in (earlier.config, settings.saved))
        self._digests, self._settings = earlier.digests, settings
        if (self._old.get("strategy.engine"), self._new.get("strategy.engine")) == ("ort", "auto"):
            self._old["strategy.engine"] = "auto"  # the first release's default, in a folder that it wrote
        self.other_values = {key for key in self._old | self._new if not self._is_same(key)}
        # One that only follows another is not a change of its own.
        self.keys = [
            key
            for key in sorted(self.other_values)
            if key not in _NOT_OF_THE_RUN and self.other_values.isdisjoint(references(settings.written.get(key)))
        ]
        self._files = inputs.changed_since(earlier.contents, self.other_values)

    def _is_same(self, key: str) -> bool:
        old, new = self._old.get(key), self._new.get(key)
        before, now = self._digests.get(key), self._settings.digests.get(key)
        if not before and (not now or old == new):
            return old == new
        if not before and key in self._settings.credentials:  # an earlier release has written its value
            return key in self._old
        return (before or digest(key, old)) == (now or digest(key, new))

    def __bool__(self) -> bool:
        return bool(self.keys or self._files)

    def __str__(self) -> str:
        return listed([*map(self._described, self.keys), *self._files])

    def _described(self, key: str) -> str:
        before = "with another value" if key in self._settings.digests else f"was {self._old.get(key)}"
        return f"{key}={self._new.get(key)} ({before})"

    @property
    def are_incidental(self) -> bool:
        return not self._files and all(_is_among(key, _INCIDENTAL) for key in self.keys)

    @property
    def of_the_start(self) -> list[str]:
        return [key for key in _OF_THE_START if key in self.keys or key in self._files.values()]

    def keep_the_run(self, *, is_finished: bool) -> bool:
        """A finished run goes on only for a higher limit. Any other change to it is the next experiment."""
        if is_finished and not any(_is_among(key, _LIMITS) and not self._is_lower(key) for key in self.keys):
            return self.are_incidental
        return not self._files and all(_is_among(key, (*_INCIDENTAL, *_LIMITS, *_ADJUSTABLE)) for key in self.keys)

    def _is_lower(self, key: str) -> bool:
        old, new = (math.inf if each.get(key) in (-1, None) else each[key] for each in (self._old, self._new))
        return isinstance(old, int | float) and isinstance(new, int | float) and new < old


def _is_among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
