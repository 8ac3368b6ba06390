"""Reads OmegaConf's configs among the hyper-parameters without trusting the file, or importing OmegaConf.

They are saved as Lightning saves them: pickled, and with their interpolations unresolved.
"""

import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_memopt.checkpoint.plain import Simplifier, classes_in, mapped
from lightning_memopt.checkpoint.unpickling import DefaultDict, Global, StandIn

HYPER_PARAMETERS = re.compile(r"(hyper_parameters|hparams_type)$")  # the module's and the data module's

_TAKEN_FROM_ANY = ("state_dict", "optimizer_states", "lr_schedulers", "MixedPrecision")

# All that the pickle of a config names, unless that has a schema, an enum or a path.
_PARTS = {
    *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig", "typing.Any"),
    *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata"),
    *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "Boolean", "Bytes", "Float", "Integer", "String")),
    *(f"builtins.{kind}" for kind in ("bool", "dict", "float", "int", "list", "str")),
}
_AS_IN_PYTHON_2 = {f"__builtin__.{kind}" for kind in ("bool", "dict", "float", "long", "list", "unicode")}


class _Part(StandIn):
    """Takes the place of one of those classes in `torch.load`."""

    def __new__(cls, *_: Any) -> "_Part":
        StandIn.__init__(part := super().__new__(cls), cls.__name__)
        return part

    def __setstate__(self, state: Any) -> None:
        self.state = state


_INERT: list[Any] = [(type(name, (_Part,), {}), name) for name in _PARTS]
_INERT.append((lambda *_: {}, "collections.defaultdict"))


def as_data(load: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Calls `load`. If `weights_only` refuses the configs among the hyper-parameters, they come as dicts and lists."""
    try:
        return load(*args, **kwargs)
    except pickle.UnpicklingError as refusal:
        try:
            with torch.serialization.safe_globals(_INERT):
                checkpoint = load(*args, **kwargs)
        except Exception:
            raise refusal from None
        own = _hyper_parameters(checkpoint)
        others = mapped([value for key, value in checkpoint.items() if key not in own], _as_read)
        if classes_in(others) or not classes_in(own := mapped(own, _as_read)):
            raise
    return checkpoint | mapped(own, lambda leaf: Simplifier()(leaf) if isinstance(leaf, StandIn | Global) else leaf)


def is_needed(key: Any, checkpoint: Mapping[str, Any]) -> bool:
    """A run has built its module already, and takes little from another trainer but its optimizer and schedule."""
    return not HYPER_PARAMETERS.search(str(key)) if "loops" in checkpoint else key in _TAKEN_FROM_ANY


def _as_read(leaf: Any) -> Any:
    is_class = isinstance(leaf, type) and issubclass(leaf, _Part)
    return Global(leaf.__name__, leaf.__name__.rpartition(".")[0]) if is_class else leaf


def _hyper_parameters(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if HYPER_PARAMETERS.search(str(key))}


def entries_with_configs(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the hyper-parameters, as `unpickling` read them, if they hold a config; and the other names in them."""
    entries = _hyper_parameters(checkpoint)
    names: set[str] = set()
    seen: set[int] = set()
    pending: list[Any] = [entries]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, StandIn | Global):
            names.add(value.name)
        if isinstance(value, StandIn | DefaultDict):
            pending += vars(value).values()
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += value
    if not any(name.startswith("omegaconf.") for name in names):
        return {}, []
    return entries, sorted(names - _PARTS - _AS_IN_PYTHON_2)
