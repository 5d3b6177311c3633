"""Trace a Python function into one graph of tensor operations, including the backward pass and in-place updates.

Dynamo would split a gradient step into a forward graph, a backward graph and Python around them, and would
trace TensorDict's and TorchRL's own code again in every process. `make_fx` sees only the tensor operations.
It runs on fake tensors, so nothing is computed or changed, and reading a tensor's value in Python is an error
instead of a graph break.
"""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tag, Tensor, fx
from torch._subclasses.fake_tensor import should_allow_numbers_as_tensors
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from marl.compile.aliases import first_equals, overwritten, targets
from marl.compile.errors import NotCompiled, lines_outside_marl, place_of
from marl.compile.rewrites import one_hot, rewrites_for
from marl.compile.selections import SAME_MASK, MaskedIndexing, needs_fixed_shape

aten = torch.ops.aten
Function = Callable[..., Sequence[Tensor]]

_INDEXING = {aten.index, aten.index_select, aten.gather, aten.take, aten.embedding}
_INDEXING |= {aten.index_put, aten.index_add, aten.index_copy, aten.scatter, aten.scatter_add}
_DIVIDING = {aten.floor_divide, aten.remainder, aten.fmod, aten.div}


@dataclass(frozen=True)
class Trace:
    """A traced function: its FX graph and the tensors that it closes over.

    Attributes:
        graph: takes `captured`, then the function's own arguments.
        captured: the tensors that the function uses besides its arguments, such as weights. The graph sees in-place
            changes to them, but not their replacement by another tensor.
    """

    graph: fx.GraphModule
    captured: list[Tensor]
    device: torch.device

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Run the graph in torch's own operations."""
        with torch.no_grad():
            return self.graph(*self.captured, *inputs)

    def changed(self) -> list[Tensor]:
        """Return the tensors in `captured` that the graph modifies in place."""
        written = overwritten(self.graph.graph)
        return [x for x, node in zip(self.captured, self.graph.graph.nodes, strict=False) if node in written]

    def changed_inputs(self) -> list[int]:
        """Return the indices of the function's own arguments that the graph modifies in place."""
        written = overwritten(self.graph.graph)
        return [i for i, node in enumerate(self._inputs()) if node in written]

    def used_inputs(self) -> list[int]:
        """Return the indices of the function's own arguments that the graph reads."""
        return [i for i, node in enumerate(self._inputs()) if node.users]

    def _inputs(self) -> list[fx.Node]:
        return list(self.graph.graph.find_nodes(op="placeholder")[len(self.captured) :])


def trace(function: Function, inputs: Sequence[Tensor], device: torch.device, fused: bool = True) -> Trace:
    """Trace `function` on fake tensors. If `fused`, rewrite some operations into forms that suit the compiler."""

    masks = MaskedIndexing()

    def _traced_call(tensors: list[Tensor]) -> list[Tensor]:  # `place_of` looks below this name.
        with _NoValues(), _CheckedOneHot(), masks:
            results = list(function(*tensors))
        if not all(isinstance(x, Tensor) for x in results):
            raise TypeError("Its results must be tensors.")
        return results

    distinct = [x.detach() for x in inputs]  # One tensor that is given twice would become one input.
    tracer = make_fx(_traced_call, rewrites_for(device, fused), tracing_mode="fake", _allow_non_fake_inputs=True)
    try:
        with _set_up_for_tracing():
            module = tracer(distinct)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if masks.latest and not lines_outside_marl(frames):  # The selection was returned to marl's code.
            raise needs_fixed_shape(masks.latest) from error
        if isinstance(error, NotCompiled):
            raise
        if any(word in repr(error) for word in ("numpy", "DataDependent", "data-dependent", "data pointer")):
            raise _needs_a_value(frames) from error
        cause = str(error).partition("\n")[0][:200]
        raise NotCompiled(f"torch cannot trace it ({place_of(frames)}): {cause}") from error
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())
    captured = _lift_attributes(module)
    _prove_masks_equal(graph, captured)
    graph.eliminate_dead_code(is_impure_node=has_effect)
    for node in graph.nodes:
        # Not as `val`: Inductor would use those fake tensors as example inputs, but only some inputs have one.
        values = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
        node.meta = {"on_host": any(x.device.type != device.type for x in values), "example": node.meta.get("val")}
    return Trace(fx.GraphModule(torch.nn.Module(), graph), captured, device)


def has_effect(node: fx.Node) -> bool:
    """Whether a node must run even if nothing uses its result. That includes raising an error."""
    operation, example = getattr(node.target, "overloadpacket", None), node.meta.get("val", node.meta.get("example"))
    divides_integers = operation in _DIVIDING and not example.is_floating_point() and isinstance(node.args[1], fx.Node)  # type: ignore[union-attr]
    may_raise = operation in _INDEXING or operation is aten._assert_async or divides_integers
    return node.is_impure() or bool(targets(node)) or may_raise


def holds_literal(node: fx.Node) -> bool:
    """Whether a captured tensor is a literal in the function's code, such as `torch.tensor([1, 2])`."""
    return all(user.target is aten.lift_fresh_copy.default for user in node.users)


@contextlib.contextmanager
def _set_up_for_tracing() -> Iterator[None]:
    # oneDNN's recurrent layers pass a workspace to their backward pass, whose size a fake tensor does not know.
    onednn: Any = torch.backends.mkldnn
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # It prints each error, and then raises it.
    before, (onednn.enabled, logger.disabled) = (onednn.enabled, logger.disabled), (False, True)
    try:
        yield
    finally:
        onednn.enabled, logger.disabled = before


class _NoValues(TorchDispatchMode):
    """Keeps tracing from reading or computing the values of tensors."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Fake mode really executes arithmetic whose operands are all real, even `count += 1`. Their aliases are fake.
        if should_allow_numbers_as_tensors(operation):
            args = [aten.alias(x) if type(x) in (Tensor, torch.nn.Parameter) else x for x in args]
        result = operation(*args, **kwargs or {})
        if Tag.data_dependent_output in operation.tags and not isinstance(result, bool | int | float):
            raise _needs_a_value(traceback.extract_stack())
        sizes = (n for x in tree_leaves(result) for n in x.shape) if Tag.dynamic_output_shape in operation.tags else ()
        if any(isinstance(n, torch.SymInt) for n in sizes):
            raise needs_fixed_shape()
        return result


class _CheckedOneHot(TorchFunctionMode):
    """On a fake tensor torch's `one_hot` checks no range, and on a real one it reads the values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (one_hot if function is torch.nn.functional.one_hot else function)(*args, **kwargs or {})


def _needs_a_value(frames: traceback.StackSummary) -> NotCompiled:
    return NotCompiled(
        f"it needs a tensor's value on the host ({place_of(frames)}). Use torch.where in place of `if`, tensors in "
        "place of .item() and NumPy, and work out constants in a game's `prepare`"
    )


def _lift_attributes(module: fx.GraphModule) -> list[Tensor]:
    """Make the tensors that the graph closes over its first arguments, and return them."""
    graph, captured, holders = module.graph, list[Tensor](), dict[int, fx.Node]()
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if id(tensor) not in holders:
            with graph.inserting_before(first):
                holders[id(tensor)] = graph.placeholder(f"captured_{len(captured)}")
            captured.append(tensor.detach())
        node.replace_all_uses_with(holders[id(tensor)])
    for node in graph.find_nodes(op="get_attr"):
        graph.erase_node(node)
    return captured


def _prove_masks_equal(graph: fx.Graph, captured: Sequence[Tensor]) -> None:
    """Remove the assertions that two selections have the same mask, or raise `NotCompiled` if one might fail."""
    assertions: Any = graph.find_nodes(op="call_function", target=aten._assert_async.msg)
    assertions = [node for node in assertions if node.args[1].startswith(SAME_MASK)]
    first = first_equals(graph, captured) if assertions else {}
    for node in assertions:
        one, other = node.args[0].args[0].args
        if first[one] is not first[other]:
            raise NotCompiled(node.args[1].removeprefix(SAME_MASK))
        graph.erase_node(node)
