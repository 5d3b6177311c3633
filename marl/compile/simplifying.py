"""Simplify a traced graph for capture as a CUDA graph, which cannot run CPU operations and pays for every kernel."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from marl.compile.aliases import first_equals, is_pure, overwritten
from marl.compile.errors import ON_THE_HOST, NotCompiled
from marl.compile.tracing import Trace, has_effect, holds_literal

aten = torch.ops.aten

_READ_ON_THE_HOST = {aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_}
"""Operations that read their value on the host, so it had better be there."""


def simplified(traced: Trace) -> Trace:
    """Fold constants and eliminate common subexpressions."""
    graph = copy.deepcopy(traced.graph)
    captured = dict(zip(graph.nodes, traced.captured, strict=False))
    written = overwritten(graph)
    known = {node: x for node, x in captured.items() if holds_literal(node)}
    for node in graph.nodes:
        if is_pure(node) and node not in written and all(x in known for x in node.all_input_nodes):
            operation: Callable[..., Any] = node.target
            known[node] = operation(*fx.map_arg(node.args, known.get), **fx.map_arg(node.kwargs, known.get))
    if any(node.meta.get("on_host") for node in graph.nodes if node not in known):
        raise NotCompiled(ON_THE_HOST)
    _merge_repeats(graph, written, traced.captured)
    captured |= _as_arguments(graph, known, traced.device)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and (node in known or not has_effect(node)):
            graph.erase_node(node)
    return Trace(graph, [captured[x] for x in graph.find_nodes(op="placeholder") if x in captured], traced.device)


def _as_arguments(graph: fx.Graph, known: dict[fx.Node, Tensor], device: torch.device) -> dict[fx.Node, Tensor]:
    """Replace the folded constants that other nodes use with new leading graph arguments, and return their values."""
    arguments: dict[fx.Node, Tensor] = {}
    for user in [node for node in graph.nodes if node not in known]:
        for node in [x for x in user.all_input_nodes if x in known]:
            with graph.inserting_before(next(iter(graph.nodes))):
                argument = graph.placeholder(f"constant_{len(arguments)}")
            arguments[argument] = known[node] if _takes_host_numbers(user) else known[node].to(device)
            user.replace_input_with(node, argument)
    return arguments


def _takes_host_numbers(node: fx.Node) -> bool:
    """Whether an operation passes a CPU scalar to its kernel by value. Any other would wait for a copy to the GPU."""
    operation = getattr(node.target, "overloadpacket", None)
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and operation not in (aten.where, aten.clone)
    return pointwise or operation in _READ_ON_THE_HOST


def _merge_repeats(graph: fx.Graph, written: set[fx.Node], captured: Sequence[Tensor]) -> None:
    """Eliminate common subexpressions: reuse the result of an earlier operation on the same values."""
    for node, first in first_equals(graph, captured).items():
        if node is not first and node not in written and first not in written:
            node.replace_all_uses_with(first)
