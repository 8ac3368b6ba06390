"""What turns a captured graph into something that runs: ONNX Runtime or Inductor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import fx

from lightning_memopt._notices import Notices
from lightning_memopt._torch_internals import compile_forward_and_backward, compile_with_inductor
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.coverage import Coverage, flops_of
from lightning_memopt.engine.execution import compile_region
from lightning_memopt.engine.placement import LINEAR, Placement, is_computation
from lightning_memopt.engine.regions import assemble, schedule
from lightning_memopt.engine.runtime import Runtime


class Backend(Protocol):
    @property
    def exports(self) -> int: ...

    @property
    def cache_hits(self) -> int: ...

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], coverage: Coverage) -> Callable[..., Any]:
        """Compiles both directions of a graph from Dynamo, and notes in `coverage` what runs where."""

    def trim(self) -> None:
        """Frees what was kept for reuse within a step."""

    def close(self) -> None: ...


class OnnxRuntimeBackend:
    def __init__(
        self, device: torch.device, cache_dir: Path, notices: Notices, *, selective: bool, profile_dir: Path | None
    ) -> None:
        self._runtime = Runtime(device, GraphCache(cache_dir / "graphs", notices), profile_dir)
        self._placement = Placement(self._runtime)
        self._selective = selective

    @property
    def exports(self) -> int:
        return self._runtime.exports

    @property
    def cache_hits(self) -> int:
        return self._runtime.cache_hits

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], coverage: Coverage) -> Callable[..., Any]:
        return compile_forward_and_backward(
            graph, inputs, lambda direction: self._rewrite(direction, coverage), selective=self._selective
        )

    def trim(self) -> None:
        self._runtime.trim()

    def close(self) -> None:
        self._runtime.close()

    def _rewrite(self, module: fx.GraphModule, coverage: Coverage) -> fx.Graph:
        obstacles = {node: self._placement.obstacle(node) for node in module.graph.nodes}
        for node, obstacle in obstacles.items():
            if is_computation(node):
                is_linear = getattr(node.target, "overloadpacket", None) in LINEAR
                coverage.count(flops_of(node), obstacle, is_linear=is_linear)
        steps = schedule(module.graph, {node for node, obstacle in obstacles.items() if obstacle is None})
        return assemble(steps, lambda region: compile_region(region, self._runtime))


@dataclass
class InductorBackend:
    exports: int = field(default=0, init=False)
    cache_hits: int = field(default=0, init=False)

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], coverage: Coverage) -> Callable[..., Any]:
        return compile_with_inductor(graph, inputs)

    def trim(self) -> None:
        pass

    def close(self) -> None:
        pass
