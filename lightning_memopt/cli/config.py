"""Composes the Hydra config of `memopt train` and `memopt plan`, and builds what it names."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException, MissingConfigException, OverrideParseException
from lightning.fabric.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.cli.checking import check, guess, known_keys, leaves
from lightning_memopt.cli.redaction import keep_from_output
from lightning_memopt.cli.settings import variables_in
from lightning_memopt.errors import ConfigurationError, MemOptError

PACKAGE, PRIMARY = "lightning_memopt.conf", "train"


def _on_disk(run_dir: Any, instead: str | None = None) -> str:
    """Hydra needs a folder on a disk, also for a run in a bucket."""
    _, is_url, rest = str(run_dir).partition("://")
    return (instead or f"runs/{rest}") if is_url else str(run_dir)


OmegaConf.register_new_resolver("on_disk", _on_disk, replace=True)


def compose(overrides: list[str]) -> DictConfig:
    """The checked config. `overrides` may hold Hydra's `--config-dir`, `--config-name` and `--config-path`."""
    sources, overrides = split_sources(overrides)
    import_from(Path.cwd())
    with _search_path(sources) as search_path:
        try:
            config = _compose(sources.config_name, [*search_path, *overrides])
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise ConfigurationError(_explain(error, sources.config_name, [*search_path, *overrides])) from error
    complete(config)
    return config


def complete(config: DictConfig) -> None:
    """Checks the config, and lets a memory budget choose in place of a recipe's default recompute."""
    keep_from_output(variables_in(config))
    check(config)
    if "://" in config.run_dir and config.run_dir.endswith("/"):  # a store keeps a doubled slash
        config.run_dir = config.run_dir.rstrip("/")
    is_default = leaves(OmegaConf.to_container(config)).get("strategy.recompute") == "${default_recompute}"
    if is_default and config.strategy.get("memory_budget") is not None:
        config.strategy.recompute = None


def build(node: DictConfig, **extra: Any) -> Any:
    """Calls the node's `_target_`, with `extra` as further arguments."""
    try:
        constructor = hydra.utils.instantiate(node, _convert_="all", _partial_=True)
    except InstantiationException as error:  # from an object among the arguments
        if isinstance(error.__cause__, MemOptError):
            raise error.__cause__ from None
        raise
    try:
        return constructor(**extra)
    except (ValueError, MisconfigurationException) as error:
        if node._target_.startswith("lightning."):  # so it is not a fault in the user's code
            raise ConfigurationError(f"{node._target_.rpartition('.')[2]}: {error}") from error
        raise


def import_from(folder: Path) -> None:
    """Makes the user's modules importable. They come last, so that a `datasets.py` hides no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def split_sources(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Hydra's flags that say where configs are, and all other arguments."""
    parser = argparse.ArgumentParser(prog="memopt", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=lambda name: Path(name).expanduser().absolute())
    parser.add_argument("--config-path", "-cp", type=lambda name: Path(name).expanduser().absolute())
    parser.add_argument("--config-name", "-cn", default=PRIMARY)
    parser.add_argument("-c", dest="shown")  # Hydra's `--cfg`, which would be taken for the start of these
    sources, others = parser.parse_known_args(arguments)
    for folder in (sources.config_dir, sources.config_path):
        if folder and not folder.is_dir():
            raise ConfigurationError(f"The config folder {folder} does not exist.")
    return sources, [*others, *(["--cfg", sources.shown] if sources.shown else [])]


@contextmanager
def _search_path(sources: argparse.Namespace) -> Iterator[list[str]]:
    """Yields overrides. Hydra's Python API has no `--config-dir`, and looks for the primary config in one place."""
    primary, added = sources.config_path, sources.config_dir and f"file://{sources.config_dir}"
    if added and not primary and sources.config_name.removesuffix(".yaml") != PRIMARY:
        primary, added = sources.config_dir, f"pkg://{PACKAGE}"
    with (
        hydra.initialize_config_dir(str(primary), version_base="1.3")
        if primary
        else hydra.initialize_config_module(PACKAGE, version_base="1.3")
    ):
        yield ["hydra.searchpath=['" + added.replace("'", r"\'") + "']"] if added else []


def _compose(name: str, overrides: list[str]) -> DictConfig:
    """Of the interpolations, it resolves those that work only while Hydra runs a job."""
    config = hydra.compose(name, overrides, return_hydra_config=True)
    with attributes(HydraConfig.instance(), cfg=config), flag_override(config, "struct", False):
        job = config.hydra.job
        job.id, job.num = "0", 0
        config.hydra.runtime.output_dir = str(Path(config.hydra.run.dir).absolute())
        for key, value in leaves(OmegaConf.to_container(config)).items():
            if not key.startswith("hydra.") and "${hydra:" in str(value):
                OmegaConf.update(config, key, OmegaConf.select(config, key), merge=False)
        del config["hydra"]
    return config


def _explain(error: Exception, name: str, overrides: list[str]) -> str:
    message = str(error) or str(error.__cause__)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} `{choice}`.{guess(choice, error.options)} Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return (
            f"`{error.override}` is not a `key=value` that Hydra reads. A value with spaces, accents, brackets or `=` "
            "needs quotes that the shell passes on: \"data.path='my (1).txt'\"."
        )
    if unlisted := re.match(r"Could not override '([^']+)'\.\s+To append", message):
        return _explain_unlisted(unlisted[1], name, overrides)
    if isinstance(error.__cause__, OmegaConfBaseException) and str(error):
        message += f": {error.__cause__}"
    return re.split(r"\s*(?:Config search path|full_key):", message)[0].strip()


def _explain_unlisted(key: str, name: str, overrides: list[str]) -> str:
    place = next(place for place, override in enumerate(overrides) if override.partition("=")[0] == key)
    groups = [group for group in GlobalHydra.instance().config_loader().list_groups("") if group != "hydra"]
    others = [other for at, other in enumerate(overrides) if at < place or other.partition("=")[0] in groups]
    known = [*groups, *known_keys(_compose(name, others))]
    if key not in known and (hint := guess(key, known)):
        return f"There is no setting `{key}`.{hint}"
    return f"The config does not list `{key}`. To add it, put a plus first: +{overrides[place]}"
