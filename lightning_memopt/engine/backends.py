"""What the engine asks of a compiler, and the one that PyTorch brings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import fx

from lightning_memopt._compat.torch import compile_with_inductor
from lightning_memopt.engine.coverage import Coverage

Compiled = Callable[..., Any]


class EngineBackend(Protocol):
    @property
    def exports(self) -> int: ...

    @property
    def cache_hits(self) -> int: ...

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], recompute: str, coverage: Coverage) -> Compiled:
        """Compiles both directions of a graph from Dynamo, and notes in `coverage` what runs where."""

    def trim(self) -> None:
        """Frees what was kept for reuse by the next step."""

    def close(self) -> None: ...


@dataclass
class InductorBackend:
    exports: int = field(default=0, init=False)
    cache_hits: int = field(default=0, init=False)

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], recompute: str, coverage: Coverage) -> Compiled:
        return compile_with_inductor(graph, inputs)

    def trim(self) -> None:
        pass

    def close(self) -> None:
        pass
