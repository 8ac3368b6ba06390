"""Checks a config against the signature of each `_target_`, so that the user's own classes are typed too."""

import difflib
import inspect
import logging
import re
import traceback
import typing
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from hydra.utils import get_object
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch.nn.parallel import DistributedDataParallel

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.cli.annotations import accepts, in_words
from lightning_memopt.errors import ConfigurationError, MemOptWarning, first_line
from lightning_memopt.trainer.strategy import StrategyMixin

_OBJECTS = ("model", "data", "strategy", "trainer")
_SETTINGS: dict[str, Any] = {
    "callbacks": dict | None,
    "seed": int | None,
    "run_dir": str,
    "ckpt_path": str | None,
    "trust_checkpoint": bool,
    "export_dir": str | None,
    "optimized_metric": str | list[str] | None,
    "save_every_minutes": float | None,
    "default_recompute": str | None,
}
_HYDRAS = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")


def check(config: DictConfig) -> None:
    """Raises for the first thing that is wrong. A float such as `1e4` becomes an int where that is wanted."""
    written = leaves(OmegaConf.to_container(config))
    _check_top_level(config, written)
    if missing := [key for key, value in written.items() if value == MISSING]:
        raise ConfigurationError(f"Set {' and '.join(f'{key}=...' for key in missing)}: there is no default.")
    try:
        values: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigurationError(f"`{error.full_key}` cannot be resolved: {first_line(error)}.") from error
    for key, annotation in _SETTINGS.items():
        if key in values:
            _check_value(config, key, annotation, values[key])
    objects = {key: values.get(key) for key in _OBJECTS if key != "data" or values.get(key)}
    objects |= {f"callbacks.{name}": node for name, node in (values.get("callbacks") or {}).items() if node}
    for key, node in objects.items():
        if not isinstance(node, dict) or "_target_" not in node:
            others = [f"callbacks.{name}" for name in values.get("callbacks") or () if f"callbacks.{name}" != key]
            raise ConfigurationError(f"`{key}` has no `_target_` to say which class it is.{guess(key, others)}")
    for key, node in _targets(values):
        _check_arguments(config, key, node)


def known_keys(config: DictConfig) -> list[str]:
    """Those that the config lists, and those that `+` can add."""
    values = OmegaConf.to_container(config)
    keys = list(leaves(values))
    for key, node in _targets(values):
        with suppress(ConfigurationError):
            keys += [f"{key}.{name}" for name in _parameters(_locate(key, node["_target_"]))[0]]
    return keys


def guess(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append, or nothing. Of dotted keys the last part counts first, and then the place."""
    place, _, name = word.rpartition(".")
    known = list(dict.fromkeys(known))
    beside = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == place}
    matches = [beside[match] for match in difflib.get_close_matches(name, beside, 1, max(cutoff, 0.8))]
    matches += difflib.get_close_matches(word, [key for key in known if key.endswith(f".{name}")], 1, 0)
    matches += [beside[match] for match in difflib.get_close_matches(name, beside, 1, cutoff)]
    matches += difflib.get_close_matches(word, known, 1, 0.85)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def leaves(node: Any, prefix: str = "", whole: Container[str] = ()) -> dict[str, Any]:
    """By dotted key. A list is one value, and so is whatever has one of the keys `whole`."""
    if not isinstance(node, Mapping) or prefix[:-1] in whole:
        return {prefix[:-1]: node}
    return {key: value for name in node for key, value in leaves(node[name], f"{prefix}{name}.", whole).items()}


def texts_in(value: Any) -> list[str]:
    """Of a setting, also within lists."""
    if isinstance(value, list | dict):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts_in(each)]
    return [value] if value and isinstance(value, str) else []


def references(value: Any) -> list[str]:
    """The keys that an unresolved value interpolates."""
    return re.findall(r"\$\{(?:oc\.select:)?\s*([\w.]+)\s*[},]", str(value))


def _check_top_level(config: DictConfig, written: Mapping[str, Any]) -> None:
    if "recipe" in config:
        raise ConfigurationError("A recipe's first line must be `# @package _global_`, or its keys have no effect.")
    used = {key.lstrip(".").split(".")[0] for value in written.values() for key in references(value)}
    for key in map(str, config):
        if key not in (*_OBJECTS, *_SETTINGS, *used):
            others = [other for other in written if other.split(".")[0] != key]
            if hint := guess(key, [*_OBJECTS, *_SETTINGS, "recipe", *others], cutoff=0.75):
                raise ConfigurationError(f"There is no setting `{key}`.{hint}")
            warnings.warn(f"Nothing uses the setting `{key}`.", MemOptWarning, stacklevel=1)


def _targets(node: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(node, dict) and "_target_" in node:
        yield key, node
        if node.get("_recursive_") is False:  # the class builds these itself, with arguments of its own
            return
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for name, child in children:
        yield from _targets(child, f"{key}.{name}" if key else str(name))


def _check_arguments(config: DictConfig, key: str, node: Mapping[str, Any]) -> None:
    parameters, is_open = _parameters(_locate(key, node["_target_"]))
    owner = node["_target_"].rpartition(".")[2]
    for name, value in node.items():
        if name in parameters and value != parameters[name].default:
            _check_value(config, f"{key}.{name}", parameters[name].annotation, value)
        elif name not in (*parameters, *_HYDRAS) and not is_open:
            listed = [other for other in leaves(OmegaConf.to_container(config)) if other != f"{key}.{name}"]
            hint = guess(f"{key}.{name}", [*(f"{key}.{known}" for known in parameters), *listed])
            hint = hint or f" It takes {', '.join(parameters) or 'none'}."
            raise ConfigurationError(f"`{key}.{name}` is not an argument of {owner}.{hint}")
    required = [name for name, parameter in parameters.items() if parameter.default is Parameter.empty]
    is_built_whole = key.split(".")[0] in (*_OBJECTS, "callbacks") and not (node.get("_partial_") or "_args_" in node)
    if is_built_whole and (absent := [f"+{key}.{name}=..." for name in required if name not in node]):
        raise ConfigurationError(f"{owner} needs {' and '.join(absent)}")


def _check_value(config: DictConfig, key: str, annotation: Any, value: Any) -> None:
    if annotation is Parameter.empty or accepts(annotation, value):
        return
    if isinstance(value, float) and value.is_integer() and accepts(annotation, int(value)):
        OmegaConf.update(config, key, int(value))
        return
    allowed = in_words(annotation)
    hint = guess(value, allowed) if isinstance(value, str) else ""
    if isinstance(value, int | float) and accepts(annotation, "off" if value is False else str(value)):
        hint = " Put text in quotes: YAML reads digits as a number, and `off` as false."
    *others, last = allowed
    shown = {None: "null", False: "false", True: "true"}[value] if isinstance(value, bool | None) else repr(value)
    if "oc.env" in (written := str(leaves(OmegaConf.to_container(config)).get(key))):
        shown, hint = written, hint or " A variable is text, unless it is within `${oc.decode:...}`."
    raise ConfigurationError(f"{key}={shown} is not valid. Use {', '.join(others)}{' or ' * bool(others)}{last}.{hint}")


def _locate(key: str, path: Any) -> Any:
    try:
        with attributes(logging.getLogger("hydra.utils"), disabled=True):  # it logs the error that it raises
            return get_object(str(path))
    except (ImportError, ValueError) as error:
        cause = error.__cause__  # None if the path is malformed
    module, _, name = str(path).rpartition(".")
    is_absent = isinstance(cause, ModuleNotFoundError) and f"{path}.".startswith(f"{cause.name}.")
    if isinstance(cause, ImportError) and not is_absent:
        is_ours = str(path).startswith("lightning_memopt.recipes")
        advice = " The recipes need the extra `lightning-memopt[recipes]`." if is_ours else ""
        raise ConfigurationError(f"{key}._target_={path} cannot be imported: {cause}.{advice}") from cause
    if cause and not is_absent and not _is_failed_lookup(cause):
        raise cause from None  # a fault in the user's module, with its traceback
    if module and cause and getattr(cause, "name", None) in (path, name):
        raise ConfigurationError(
            f"{key}._target_={path}: {module} has no `{name}`.{guess(name, dir(_locate(key, module)))}"
        )
    raise ConfigurationError(
        f"{key}._target_={path}: there is no module `{module or name}`. Give `module.Class`, of a module that is "
        "installed or in the working directory."
    )


def _is_failed_lookup(error: BaseException) -> bool:
    """Returns whether an attribute along the path is missing, as opposed to one that a module used on import."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, AttributeError) and all(frame.name != "<module>" for frame in frames)


def _parameters(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Also whether it takes any other name. Only of our classes and DDP's is it known where `**kwargs` go."""
    try:
        declared = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # written in C
        return {}, True
    function = target.__init__ if inspect.isclass(target) else target
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    own = {
        parameter.name: parameter.replace(annotation=_evaluated(parameter.annotation, scope))
        for parameter in declared
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    }
    is_open = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in declared)
    is_ours = inspect.isclass(target) and target.__module__.startswith("lightning_memopt.")
    if not is_open or not (is_ours or target is DDPStrategy):
        return own, is_open
    bases = [base for base in target.__mro__ if "__init__" in vars(base)]
    receiver = DDPStrategy if issubclass(target, StrategyMixin) else bases[1]
    inherited, is_open = _parameters(DistributedDataParallel if target is DDPStrategy else receiver)
    return {name: parameter.replace(default=None) for name, parameter in inherited.items()} | own, is_open


def _evaluated(annotation: Any, scope: dict[str, Any]) -> Any:
    """One at a time, since an annotation may name what is imported only for type checkers."""
    try:
        return typing.get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), scope)["it"]
    except Exception:
        return Any
