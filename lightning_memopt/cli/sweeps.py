"""What `--multirun` needs from us: a folder name for each job, and a check before the first one starts."""

import hashlib
from enum import Enum
from typing import Any
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from lightning_memopt.cli import launching
from lightning_memopt.errors import ConfigurationError

_LONGEST_NAME = 200  # file systems allow 255 bytes


def variants(overrides: list[str]) -> list[list[str]]:
    """Plain overrides among which each swept value occurs. Empty with a glob or an interval."""
    try:
        parsed = OverridesParser.create().parse_overrides(overrides)
    except HydraException:  # composing will say why
        return [overrides]
    choices = []
    for text, override in zip(overrides, parsed, strict=True):
        if override.is_choice_sweep() or override.is_range_sweep():
            if "glob(" in text:
                return []
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        elif override.is_sweep_override():
            return []
        else:
            choices.append([text])
    longest = max(map(len, choices), default=1)
    return [[values[min(place, len(values) - 1)] for values in choices] for place in range(longest)]


def check_search(config: DictConfig, sweeper: Any) -> None:
    """Raises before the first trial for what Optuna would find out only after it, or never."""
    if not (wanted := config.get("optimized_metric")):
        raise ConfigurationError("Optuna needs a metric. Set optimized_metric=NAME, to a name that the module logs.")
    names, directions = (1 if isinstance(value, str | Enum) else len(value) for value in (wanted, sweeper.direction))
    if names != directions:
        raise ConfigurationError(f"optimized_metric has {names} names, and hydra.sweeper.direction has {directions}.")
    if launching.repeats_the_command() and sweeper.sampler.get("seed") is None:
        raise ConfigurationError(
            "Each rank runs Optuna for itself here. Set hydra.sweeper.sampler.seed=0, so that all choose alike."
        )


def name_jobs(overrides: list[str]) -> None:
    """After the swept values alone, so that a job finds its folder again in a longer sweep, or on other devices."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    fixed = {override.get_key_element() for override in parsed if not override.is_sweep_override()}

    def name(of_job: list[str]) -> str:
        swept = [override.lstrip("+") for override in of_job if override.partition("=")[0] not in fixed]
        whole = quote(",".join(swept), safe="=,+") or "0"
        if len(whole) > _LONGEST_NAME:
            return f"{whole[:_LONGEST_NAME]}-{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
        return whole

    OmegaConf.register_new_resolver("swept", name, replace=True)
