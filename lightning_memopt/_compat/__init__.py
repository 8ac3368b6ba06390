"""The private and version-dependent APIs of the dependencies, in one module for each.

No release is refused. Each module lists what a feature needs, and the feature asks for that before it starts.
"""

import operator
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from lightning_memopt.errors import DependencyError

# By import name, what to install.
_OPTIONAL = {
    "deepspeed": "deepspeed",
    "h5py": "h5py",
    "hydra": "hydra-core",
    "omegaconf": "omegaconf",
    "onnx": "onnx",
    "platformdirs": "platformdirs",
    "pydantic": "pydantic",
}


@dataclass(frozen=True)
class Feature:
    """A feature and the private names that it needs, each as `module:attribute` or as `object.attribute`."""

    name: str
    needs: tuple[str, ...]

    def obstacle(self, **objects: Any) -> str | None:
        """Returns a sentence that names the first of them that is gone, or None if all are there."""
        for path in self.needs:
            root, _, rest = path.partition(".")
            try:
                pkgutil.resolve_name(path) if ":" in path else operator.attrgetter(rest)(objects[root])
            except (ImportError, AttributeError):
                return lacks(self.name, path.replace(":", "."), root if ":" in path else objects[root])
        return None

    def require(self, **objects: Any) -> None:
        if obstacle := self.obstacle(**objects):
            raise DependencyError(obstacle)


def lacks(feature: str, name: str, owner: Any) -> str:
    """Says that a release has no `name`. `owner` is the name of its package, or any module or object of that."""
    module = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__module__)
    package = module.replace(":", ".").partition(".")[0]
    release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
    return f"{feature} needs `{name}`, which {release} does not have"


def private(path: str) -> Any:
    """Returns the object at `module:attribute`. If that is gone, returns a class that says so when it is called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise DependencyError(lacks("lightning-memopt", path.replace(":", "."), path))

        return type("Missing", (), {"__new__": refuse})


@contextmanager
def importing(feature: str) -> Iterator[None]:
    """Turns the absence of a dependency that only some features need into a one-line error."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (distribution := _OPTIONAL.get((error.name or "").partition(".")[0])) is None:
            raise
        raise DependencyError(f"{feature} needs {distribution}: `pip install {distribution}`.") from None
