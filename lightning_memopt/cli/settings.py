"""A config as it is saved and compared: resolved, but for what comes from environment variables."""

import copy
import hashlib
import os
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_memopt._compat.scoped import environment
from lightning_memopt.cli.checking import leaves, texts_in
from lightning_memopt.cli.redaction import CREDENTIAL, is_distinct

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*(?:['"]?(\w+)['"]?\s*[,}])?""")  # without a name if that is computed
_OF_A_URL = re.compile(
    r"(?<=://)[^/@\s]*@|[?&][\w-]*(sig|signature|token|key|credential|expires|date)=[^&]*", re.IGNORECASE
)
_NAMES_AN_INPUT = re.compile(r"^(model|data)\..*(name|path|dir|file|model|pretrained)$")
_ROUNDS = 100_000  # so that a secret whose name does not tell cannot be guessed quickly from its digest


class Settings:
    """Every attribute but `spellings` may be written and shown.

    Attributes:
        written: Each setting as it was typed, by dotted key.
        saved: The config, in which only the settings that depend on a variable are unresolved.
        digests: One for each of those. It changes with the setting's value, but not with a credential in it.
        credentials: Those of them that hold one.
        spellings: From the values of variables to how the config spells them.
    """

    def __init__(self, config: DictConfig) -> None:
        self.written = leaves(OmegaConf.to_container(config))
        sources, values = _sources(config), _values(config)
        dependent = _depending_on(sources, config, values) if sources else []
        secret = {name for key, names in sources.items() for name in names if _is_credential(name, key)}
        with environment(**dict.fromkeys(secret, "")):
            blanked = _values(config) if secret else values
        public = {key: (blanked if self._may_be_secret(key, values[key]) else values)[key] for key in dependent}
        self.saved = _with(OmegaConf.to_container(config, resolve=True), {key: self.written[key] for key in dependent})
        self.digests = {key: digest(key, value) for key, value in public.items()}
        self.credentials = {key for key in dependent if public[key] != values[key]}
        arguments = {key: values[key] for key in dependent if key.startswith(("model.", "data."))}
        self.spellings = {
            value: text
            for value, text in variables_in(config).items()
            if is_distinct(value, text) or value in arguments.values()
        }
        for key in arguments:
            if key in self.credentials:  # such as a short one in an address, or a decoded one
                for text in set(texts_in(values[key])).difference(texts_in(blanked[key])):
                    self.spellings.setdefault(text, str(self.written[key]))

    def _may_be_secret(self, key: str, value: Any) -> bool:
        """A number is none, nor is a path, a name or a recipe's own setting, whatever its variable is called."""
        is_ours = str(self.written.get(f"{key.partition('.')[0]}._target_")).startswith("lightning_memopt.")
        is_public = is_ours or _NAMES_AN_INPUT.search(key)
        return not isinstance(value, int | float) and (not is_public or _is_credential("", key))


def variables_in(config: DictConfig) -> dict[str, str]:
    """Returns the values of the variables that the config reads, also as `Path` writes them, with their spellings."""
    values = {name: os.environ[name] for names in _sources(config).values() for name in names if os.environ.get(name)}
    return {form: f"${{oc.env:{name}}}" for name, value in values.items() for form in (str(Path(value)), value)}


def _sources(config: DictConfig) -> dict[str, list[str]]:
    """Returns the settings that read variables, each with their names."""
    sources = {}
    for key, text in leaves(OmegaConf.to_container(config)).items():
        if names := _VARIABLE.findall(str(text)):
            sources[key] = names if all(names) else _read_for(key, config)
    return sources


def _read_for(key: str, config: DictConfig) -> list[str]:
    """Finds variables whose names are computed, by trying those whose values the setting holds."""

    def is_read(name: str) -> bool:
        with environment(**{name: ""}):
            return _values(config)[key] != value

    value = _values(config)[key]
    return [name for name, held in dict(os.environ).items() if held and held in str(value) and is_read(name)]


def digest(key: str, value: Any) -> str:
    text = _OF_A_URL.sub("", repr(value))
    return hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), _ROUNDS).hex()[:32]


def _is_credential(variable: str, key: str) -> bool:
    return any(map(CREDENTIAL.search, (variable, key.rpartition(".")[2])))


def _places(node: DictConfig, prefix: str = "") -> Iterator[tuple[str, DictConfig, Any]]:
    """Yields each of the `leaves` as its key, its parent and its name there, which may have a dot of its own."""
    for name, child in node.items_ex(resolve=False):
        if isinstance(child, DictConfig):
            yield from _places(child, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}", node, name


def _values(config: DictConfig) -> dict[str, Any]:
    """Has `...` for a setting that cannot be resolved."""
    values: dict[str, Any] = {}
    for key, parent, name in _places(config):
        try:
            value = parent[name]
            values[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException:
            values[key] = ...
    return values


def _depending_on(sources: Container[str], config: DictConfig, values: Mapping[str, Any]) -> list[str]:
    """Finds the settings that lose their values without `sources`, through whatever references and resolvers."""
    for key, parent, name in _places(other := copy.deepcopy(config)):
        if key in sources:
            parent[name] = "${no.such.key}"
    without = _values(other)
    return [key for key in values if without[key] != values[key]]


def _with(node: Any, changed: Mapping[str, Any], key: str = "") -> Any:
    if key in changed or not isinstance(node, dict):
        return changed.get(key, node)
    return {name: _with(child, changed, f"{key}.{name}" if key else str(name)) for name, child in node.items()}
