"""Record the tensor operations of a running function as an FX graph, those of its backward pass too.

Dynamo would split a gradient step into a forward graph, a backward graph and Python around them. `make_fx` on fake
tensors gives the same graph as this does, but takes ten times as long.
"""

import itertools
import operator
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from marl.compile.aliases import written_arguments
from marl.compile.errors import NotCompiled, place_of
from marl.compile.selections import needs_fixed_shape

aten = torch.ops.aten
_RECORDINGS = itertools.count()


def needs_a_value() -> NotCompiled:
    return NotCompiled(
        f"it needs a tensor's value on the host ({place_of(traceback.extract_stack())}). Use torch.where in place of "
        "`if`, tensors in place of .item() and NumPy, and work out constants in a game's `prepare`"
    )


class Recording(TorchDispatchMode):
    """Runs each operation and adds it to `graph`. Each node has a meta tensor, or a list of them, as its `example`.

    Args:
        decompositions: operations to record as others. One that returns `NotImplemented` is recorded as it is.

    Attributes:
        captured: the tensors that were there before, and are the graph's first arguments.
        originals: the same, not detached.
    """

    def __init__(self, inputs: Sequence[Tensor], device: torch.device, decompositions: Mapping[Any, Any]) -> None:
        super().__init__()
        self.graph, self.captured, self.originals = fx.Graph(), list[Tensor](), list[Tensor]()
        self._device, self._decompositions, self._number = device, decompositions, next(_RECORDINGS)
        self._nodes: list[fx.Node] = []
        self._given: dict[int, tuple[Tensor, fx.Node]] = {}
        self._constants: set[fx.Node] = set()
        self._start = self.graph.placeholder("start")
        for i, x in enumerate(inputs):
            self._given[id(x)] = x, self._described(self.graph.placeholder(f"input_{i}"), x)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or each operation would pass through `torch.compiler.disable`.

    def finish(self, results: Sequence[Tensor]) -> fx.Graph:
        self.graph.output([self.node_of(x) for x in results])
        self.graph.erase_node(self._start)
        return self.graph

    def node_of(self, x: Tensor) -> fx.Node:
        if id(x) in self._given:
            return self._given[id(x)][1]
        number, index = vars(x).get("_recorded_as", (None, 0))
        if number == self._number:
            return self._nodes[index]
        with self.graph.inserting_before(self._start):
            node = self._described(self.graph.placeholder(f"captured_{len(self.captured)}"), x)
        self.captured.append(x.detach())
        self.originals.append(x)
        self._given[id(x)] = x, node
        return node

    def is_constant(self, x: Tensor) -> bool:
        """Whether it was worked out from literals alone."""
        number, index = vars(x).get("_recorded_as", (None, 0))
        return number == self._number and self._nodes[index] in self._constants

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is aten.lift_fresh.default:  # A literal, such as `torch.tensor([1, 2])`.
            node = self.graph.call_function(aten.lift_fresh_copy.default, (self.node_of(args[0].clone()),))
            self._constants.add(node)
            return self._bind(args[0], node)
        if operation in (aten._conj.default, aten._neg_view.default):
            raise NotCompiled(f"it takes a lazy conjugate ({place_of(traceback.extract_stack())}). Use conj_physical")
        if operation in self._decompositions:
            with self:
                result = self._decompositions[operation](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd"):
            with self:  # Autograd takes these apart, but a decomposition runs below it.
                return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _reads_values(operation, args, kwargs):
            if Tag.data_dependent_output not in operation.tags:
                raise needs_fixed_shape()
            if not all(self.is_constant(x) for x in args if isinstance(x, Tensor)):
                raise needs_a_value()
            return operation(*args, **kwargs)
        node = self.graph.call_function(operation, self._mapped(args), self._mapped(kwargs))
        if written_arguments(operation, args, kwargs):
            self._constants.clear()
        elif Tag.nondeterministic_seeded not in operation.tags and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
        return self._bind(operation(*args, **kwargs), node)

    def _mapped(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.node_of(x)
        if isinstance(x, dict):
            return {name: self._mapped(value) for name, value in x.items()}
        if isinstance(x, torch.Generator):
            raise NotCompiled("it draws from a generator of its own. Draw from `rng`")
        return type(x)(map(self._mapped, x)) if type(x) in (list, tuple) else x

    def _bind(self, result: Any, node: fx.Node) -> Any:
        self._described(node, result)
        if isinstance(result, list | tuple):
            for i, x in enumerate(result):
                if x is not None:
                    self._bind(x, self.graph.call_function(operator.getitem, (node, i)))
        elif isinstance(result, Tensor) and id(result) in self._given:
            self._given[id(result)] = result, node
        elif isinstance(result, Tensor):
            # On the tensor itself, because a table would have to keep every intermediate result alive.
            vars(result)["_recorded_as"] = self._number, len(self._nodes)
            self._nodes.append(node)
        return result

    def _described(self, node: fx.Node, value: Any) -> fx.Node:
        def example(x: Any) -> Any:
            if isinstance(x, Tensor):
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            return [example(item) for item in x] if isinstance(x, list | tuple) else x

        tensors = value if isinstance(value, list | tuple) else [value]
        on_host = any(isinstance(x, Tensor) and x.device.type != self._device.type for x in tensors)
        node.meta = {"example": example(value), "on_host": on_host}
        return node


class HostReads(TorchFunctionMode):
    """Refuses the ways to read a tensor's values that are no operation, and so would pass a `Recording` unseen."""

    _READERS = ("numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__")

    def __init__(self, is_constant: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_constant = is_constant

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        read = [args[0]] if name in self._READERS else []
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and args and not isinstance(args[-1], Tensor):
            read = [x for x in torch.utils._pytree.tree_leaves(args[-1]) if isinstance(x, Tensor)]
        if not all(map(self._is_constant, read)):
            raise needs_a_value()
        return function(*args, **kwargs or {})


def _reads_values(operation: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the operation's result, or its shape, comes from values that the host has to read."""
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    sized = Tag.dynamic_output_shape in operation.tags and kwargs.get("output_size") is None
    return sized or Tag.data_dependent_output in operation.tags
