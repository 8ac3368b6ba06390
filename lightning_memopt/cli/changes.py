"""Tells from two configs whether the second carries on the run of the first."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_memopt.cli.checking import leaves, references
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


class Changes:
    """The settings that differ between `saved`, which is resolved, and `config`."""

    def __init__(self, saved: Any, config: DictConfig) -> None:
        self._old, self._new = leaves(saved), leaves(OmegaConf.to_container(config, resolve=True))
        if (self._old.get("strategy.engine"), self._new.get("strategy.engine")) == ("ort", "auto"):
            self._old["strategy.engine"] = "auto"  # the first release's default, in a folder that it wrote
        written = leaves(OmegaConf.to_container(config))
        keys = [key for key in self._old | self._new if self._old.get(key) != self._new.get(key)]
        # One that only follows another is not a change of its own.
        self._keys = [
            key for key in keys if key not in _NOT_OF_THE_RUN and not set(references(written.get(key))) & set(keys)
        ]

    def __bool__(self) -> bool:
        return bool(self._keys)

    def __str__(self) -> str:
        return listed(f"{key}={self._new.get(key)} (was {self._old.get(key)})" for key in self._keys)

    @property
    def are_incidental(self) -> bool:
        return all(_is_among(key, _INCIDENTAL) for key in self._keys)

    def keep_the_run(self, *, is_finished: bool) -> bool:
        """A finished run goes on only for a new limit. Any other change to it is the next experiment."""
        if is_finished and not any(_is_among(key, _LIMITS) for key in self._keys):
            return self.are_incidental
        return all(_is_among(key, (*_INCIDENTAL, *_LIMITS, *_ADJUSTABLE)) for key in self._keys)


def _is_among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
