"""Cuts a graph into regions for the runtime and the PyTorch operators between them."""

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lightning_memopt._compat.torch import OpOverload, is_mutating


@dataclass(frozen=True)
class Region:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def is_view(node: fx.Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(target, OpOverload) and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def with_items(node: fx.Node) -> list[fx.Node]:
    """A node and, if it has several results, the nodes that pick them."""
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def inputs_of(nodes: list[fx.Node]) -> list[fx.Node]:
    members = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in members))


def drop_idle_views(graph: fx.Graph) -> None:
    """Autograd leaves many that do nothing, and on a small block each call counts."""
    aten = torch.ops.aten
    for node in list(graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.target is aten.t.default and source.target is aten.t.default:
            node.replace_all_uses_with(source.args[0])
        elif node.target is aten.detach.default:
            node.replace_all_uses_with(source, lambda user: user.op != "output")
        elif node.target is aten.view.default and source.target in (aten.view.default, aten._unsafe_view.default):
            node.update_arg(0, source.args[0])
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or not is_view(node))


def schedule(graph: fx.Graph, lowerable: Container[fx.Node]) -> list[fx.Node | Region]:
    """A region grows until a PyTorch operator needs one of its results.

    PyTorch's operators keep their order among themselves, and with it the random stream. Views at a region's edge
    stay in PyTorch, where they are free; the runtime would copy.
    """
    steps: list[fx.Node | Region] = []
    members: dict[fx.Node, None] = {}
    placed: set[fx.Node] = set()
    for node in graph.nodes:
        if node in placed:
            continue
        reads_region = any(source in members for source in node.all_input_nodes)
        if node in lowerable and (reads_region or not is_view(node)):
            members.update(dict.fromkeys(with_items(node)))
            placed.update(with_items(node))
            continue
        if reads_region or node.op == "output" or (isinstance(node.target, OpOverload) and is_mutating(node.target)):
            steps += _close(members)
            members = {}
        steps.append(node)
    return steps


def _close(members: dict[fx.Node, None]) -> list[fx.Node | Region]:
    """The region, followed by the views of its results that are read outside it."""
    read_outside: set[fx.Node] = set()
    needed_inside: set[fx.Node] = set()
    for node in reversed(members):
        if any(user not in members or (is_view(user) and user in read_outside) for user in node.users):
            read_outside.add(node)
        if (node in read_outside and not is_view(node)) or not needed_inside.isdisjoint(node.users):
            needed_inside.add(node)
    nodes = [node for node in members if node in needed_inside]
    outputs = [node for node in nodes if node in read_outside and not is_view(node)]
    views = [node for node in members if node in read_outside and is_view(node)]
    return [Region(nodes, inputs_of(nodes), outputs), *views] if nodes else []


def assemble(steps: list[fx.Node | Region], compile_region: Callable[[Region], Callable[..., Any]]) -> fx.Graph:
    """A graph in which each region is one call."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for step in steps:
        if isinstance(step, Region):
            call = graph.call_function(compile_region(step), tuple(copies[node] for node in step.inputs))
            for position, node in enumerate(step.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, position))
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
    return graph


def as_module(region: Region) -> fx.GraphModule:
    """The region in PyTorch, for tensors on any device and with any strides."""
    aten = torch.ops.aten
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in region.inputs}
    for node in region.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.kwargs = {name: value for name, value in copy.kwargs.items() if name != "device"}
        if copy.target in (aten.view.default, aten._unsafe_view.default):
            copy.target = aten.reshape.default
    graph.output([copies[node] for node in region.outputs])
    return fx.GraphModule({}, graph)
