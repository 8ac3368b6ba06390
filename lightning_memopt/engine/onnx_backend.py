"""Compiles a captured graph for ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from lightning_memopt._compat.torch import (
    Boxed,
    boxed,
    compile_forward_and_backward,
    compile_with_inductor,
    uses_flex_attention,
)
from lightning_memopt.engine.assignment import LINEAR, Assignment, is_computation
from lightning_memopt.engine.backends import Compiled
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.causal_attention import IN_BANDS
from lightning_memopt.engine.coverage import Coverage, flops_of
from lightning_memopt.engine.execution import compile_region
from lightning_memopt.engine.fusion import fuse
from lightning_memopt.engine.matmul import Matmul
from lightning_memopt.engine.regions import assemble, drop_idle_views, schedule
from lightning_memopt.engine.runtime import Runtime
from lightning_memopt.engine.tape import either, without_results
from lightning_memopt.engine.threads import alone_when_small
from lightning_memopt.errors import Notices

aten = torch.ops.aten

# A kernel may give other strides than the trace foresaw, as batch norm does, and a view of that would fail.
_IN_PYTORCH = IN_BANDS | dict.fromkeys((aten.view.default, aten._unsafe_view.default), torch.reshape)


class OnnxRuntimeBackend:
    def __init__(self, device: torch.device, cache_dir: Path, notices: Notices, profile_dir: Path | None) -> None:
        self._runtime = Runtime(device, GraphCache(cache_dir / "graphs", notices), profile_dir)
        self._placement = Assignment(self._runtime)
        self.build = self._runtime.build
        self.matmul = Matmul(self._runtime)

    @property
    def exports(self) -> int:
        return self._runtime.exports

    @property
    def cache_hits(self) -> int:
        return self._runtime.cache_hits

    def compile(self, graph: fx.GraphModule, inputs: Sequence[Any], recompute: str, coverage: Coverage) -> Compiled:
        def compile_forward(module: fx.GraphModule, results: int) -> Boxed:
            forward = self._compile(module, module.graph, coverage)
            if recompute != "layer":
                return forward
            return either(forward, self._compile(module, without_results(module.graph, results), Coverage()))

        def compile_other(module: fx.GraphModule) -> Boxed:
            return self._compile(module, module.graph, coverage)

        if uses_flex_attention(graph):  # anywhere else it keeps every score
            coverage.linear_in_pytorch, coverage.failure = True, "`flex_attention` needs Inductor, which compiled it"
            return compile_with_inductor(graph, inputs)
        fuse(graph)
        selective = recompute == "selective"
        return compile_forward_and_backward(graph, inputs, compile_forward, compile_other, selective=selective)

    def trim(self) -> None:
        self._runtime.trim()

    def close(self) -> None:
        self._runtime.close()

    def _compile(self, root: fx.GraphModule, graph: fx.Graph, coverage: Coverage) -> Boxed:
        drop_idle_views(graph)
        obstacles = {node: self._placement.obstacle(node) for node in graph.nodes}
        for node, obstacle in obstacles.items():
            if is_computation(node):
                is_linear = getattr(node.target, "overloadpacket", None) in LINEAR
                coverage.count(flops_of(node), obstacle, is_linear=is_linear)
        steps = schedule(graph, {node for node, obstacle in obstacles.items() if obstacle is None})
        assembled = assemble(steps, lambda region: compile_region(region, self._runtime))
        for node in assembled.nodes:
            node.target = _IN_PYTORCH.get(node.target, node.target)
        run = boxed(root, assembled)
        return alone_when_small(run, graph) if self._runtime.device.type == "cpu" else run
