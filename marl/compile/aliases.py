"""Alias analysis: which memory an operation modifies, and which nodes of an FX graph hold the same values."""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
_UNDECLARED_UPDATES = ("aten::native_batch_norm", "aten::cudnn_batch_norm")


def written_arguments(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that a call of an operation changes in place."""
    schema = getattr(operation, "_schema", None)
    if not schema or not (schema.is_mutable or schema.name in _UNDECLARED_UPDATES):
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | dict(kwargs)
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if schema.name in _UNDECLARED_UPDATES and given["training"]:
        names = ["running_mean", "running_var"]
    return [x for x in tree_leaves([given.get(name) for name in names]) if x is not None]


def targets(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that this one changes in place."""
    return written_arguments(node.target, node.args, node.kwargs)


def overwritten(graph: fx.Graph, anew: Collection[fx.Node] = ()) -> set[fx.Node]:
    """Return the nodes whose values some operation changes in place, directly or through a view.

    The operations `anew` count as making a new tensor instead.
    """
    owner = owners(graph, anew)
    written = {owner[x] for node in graph.nodes if node not in anew for x in targets(node)}
    return {node for node in graph.nodes if owner[node] in written}


def owners(graph: fx.Graph, anew: Collection[fx.Node] = ()) -> dict[fx.Node, fx.Node]:
    """Return for each node the one that its memory comes from: itself, unless it is a view or an update in place."""
    owner: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        owner[node] = owner[source(node)] if is_alias(node) and node not in anew else node
    return owner


def source(node: fx.Node) -> fx.Node:
    """Return the tensor whose memory a view or an update in place returns. With `out=`, that is not the first one."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0]
    return (targets(node) or node.all_input_nodes)[0]


def is_alias(node: fx.Node) -> bool:
    return node.target is operator.getitem or returns_alias(node.target)


def returns_alias(operation: Any) -> bool:
    """Whether an operation's result shares the memory of an argument."""
    schema = getattr(operation, "_schema", None)
    return schema is not None and (schema.name in _UNDECLARED_VIEWS or any(x.alias_info for x in schema.returns))


def is_pure(node: fx.Node) -> bool:
    """Whether the node is deterministic and has no side effects. A `getitem` only unpacks results, so it counts."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not (random or targets(node) or "empty" in node.target.__name__ or not node.target._schema.returns)


def first_equals(graph: fx.Graph, captured: Sequence[Tensor]) -> dict[fx.Node, fx.Node]:
    """Return for each node the first one that gives the same values, by value numbering.

    Args:
        captured: the tensors of the first placeholders. Two can be views of one, which the graph does not show.
    """
    owner = owners(graph)
    memory: dict[fx.Node, Any] = {node: x.untyped_storage()._cdata for node, x in zip(graph.nodes, captured)}  # noqa: B905
    writes: Counter[Any] = Counter()
    first: dict[fx.Node, fx.Node] = {}
    by_call: dict[str, fx.Node] = {}

    def version(node: fx.Node) -> str:
        return f"{first[node].name}@{writes[memory.get(owner[node], owner[node])]}"

    for node in graph.nodes:
        call = repr((node.target, fx.map_arg((node.args, node.kwargs), version))) if is_pure(node) else node.name
        earlier = by_call.setdefault(call, node)
        # What was changed in place since is no longer the result of that call.
        first[node] = node if not is_alias(node) and writes[earlier] else earlier
        by_call[call] = first[node]
        writes.update(memory.get(owner[x], owner[x]) for x in targets(node))
    return first
