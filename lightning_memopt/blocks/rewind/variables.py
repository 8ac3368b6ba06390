"""Finds the globals, class attributes and closures that the code of a class or a function can use."""

import functools
import sys
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

# The objects of these packages run the training, and are not a block's to change.
FRAMEWORKS = sys.stdlib_module_names | {
    *("deepspeed", "lightning", "lightning_fabric", "lightning_memopt", "numpy", "pandas", "pytorch_lightning", "torch")
}
LIBRARIES = FRAMEWORKS | {"einops", "scipy", "transformers"}  # their globals do not change in a forward
_CALL_DEPTH = 3


class Variable(NamedTuple):
    """One name in a namespace that cannot be covered whole: a module's globals, a class, a cell, or slots."""

    owner: Any
    name: str


def read(variable: Variable) -> list[Any]:
    """Returns the variable's value in a list, which is empty if it has none."""
    owner, name = variable
    with suppress(KeyError, AttributeError, ValueError):
        members = vars(owner) if isinstance(owner, type) else owner
        return [members[name] if isinstance(owner, dict | type) else getattr(owner, name)]
    return []


def write(variable: Variable, values: list[Any]) -> None:
    owner, name = variable
    if isinstance(owner, dict):
        owner.update({name: values[0]}) if values else owner.pop(name)
    else:
        setattr(owner, name, values[0]) if values else delattr(owner, name)


def package_of(value: Any) -> str:
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
    return str(module).partition(".")[0]


def used_by(owner: type | FunctionType) -> tuple[set[str], list[tuple[str, Variable]]]:
    """Returns the names that the code uses, with those of what it calls, and the variables among them by name."""
    scan = _Scan(owner) if isinstance(owner, FunctionType) and owner.__closure__ else cached_scan(owner)
    return scan.names, scan.variables


class _Scan:
    def __init__(self, owner: Any) -> None:
        self.names: set[str] = set()
        self.variables: list[tuple[str, Variable]] = []
        self._seen: set[int] = set()
        self._follow(owner, _CALL_DEPTH)

    def _follow(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        if isinstance(value, type):
            for base in (base for base in value.__mro__ if package_of(base) not in LIBRARIES):
                for name in list(vars(base)):
                    if name == "__call__" or not name.startswith(("__", "_abc_")):
                        self._variable(f"{base.__name__}.{name}", Variable(base, name), depth)
        elif isinstance(value, FunctionType):
            self._follow(vars(value).get("__wrapped__"), depth)
            if package_of(value) not in LIBRARIES:
                self._function(value, depth)

    def _function(self, function: FunctionType, depth: int) -> None:
        self.names |= (used := _names_in(function.__code__))
        scopes = [function.__globals__, vars(function)]
        for scope in scopes:
            for name in sorted(used & scope.keys()):
                if not isinstance(module := scope[name], ModuleType):
                    self._variable(name, Variable(scope, name), depth - 1)
                elif module.__name__.partition(".")[0] not in LIBRARIES and id(vars(module)) not in map(id, scopes):
                    scopes.append(vars(module))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(name, Variable(cell, "cell_contents"), depth - 1)
        if any(isinstance(default, list | dict | set) for default in function.__defaults__ or ()):
            self._variable(function.__name__, Variable(function, "__defaults__"), depth)

    def _variable(self, label: str, variable: Variable, depth: int) -> None:
        for value in read(variable):
            if isinstance(value, property | staticmethod | classmethod):
                self._follow(value.fget if isinstance(value, property) else value.__func__, depth)
            elif isinstance(value, type | FunctionType):
                self._follow(value, depth)
            else:
                self.variables.append((label, variable))


cached_scan = functools.lru_cache(1024)(_Scan)  # not for closures, whose cells may hold a whole model


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    strings = frozenset(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return strings.union(code.co_names, *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
