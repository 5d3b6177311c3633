"""What the compiled programs of both targets share: their arguments, their memory and their calls of torch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from marl.compile.errors import ON_THE_HOST, Fault, NotCompiled
from marl.compile.lowering.lowering import Lowering
from marl.compile.lowering.steps import Step, TorchCall
from marl.compile.lowering.values import Buffer, Value
from marl.compile.schedule import hoisted
from marl.compile.target import Target
from marl.compile.tracing import Trace, holds_literal

Call = Callable[[int, int], None]
"""Runs some steps for each of so many rounds, from a first one."""
FAULT = "it found an index out of range, an integer divided by zero or a false assertion"
_ATOMIC = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "_backward")
"""Torch's operations with these names may add with atomics on a GPU."""


class Program:
    """Does what a traced graph does, on inputs with the shapes of `inputs`.

    Args:
        counted: whether the first input is the number of a round, of shape [1], and no other changes between rounds.

    Attributes:
        is_empty: whether it has nothing to compute.
        repeats_exactly: whether it adds in a fixed order on a GPU too.
    """

    def __init__(self, traced: Trace, inputs: Sequence[Tensor], target: Target, counted: bool = False) -> None:
        self.target, self.device, self._counted = target, traced.device, counted
        self._inputs = [torch.empty_like(x) for x in inputs]
        self._used = [i for i in traced.used_inputs() if i >= counted]
        self._taken = [self._inputs[i] for i in self._used]
        self._changed = traced.changed_inputs()
        if _storages(inputs[i] for i in self._used) & _storages(traced.changed()):
            raise NotCompiled("it changes a tensor that is also its input")
        nodes = zip(traced.graph.nodes, traced.captured, strict=False)
        if any(x.device.type != self.device.type and node.users and not holds_literal(node) for node, x in nodes):
            raise NotCompiled(ON_THE_HOST)
        arguments = [*traced.captured, *([None, *self._inputs[1:]] if counted else self._inputs)]
        lowered = Lowering(traced.graph, arguments, self.device, target)
        self._results, self._memory = lowered.results, dict[Buffer, torch.UntypedStorage]()
        self.is_empty = not lowered.steps
        in_torch = [str(step.operation) for step in lowered.steps if isinstance(step, TorchCall)]
        self.repeats_exactly = not any(name in operation for operation in in_torch for name in _ATOMIC)
        self._plan(*(hoisted(lowered.steps) if counted else ([], lowered.steps)))
        self._given = [x.untyped_storage() for x in traced.captured]
        self._addresses: list[int] | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Run it once. The results are new tensors."""
        first = int(inputs[0]) if self._counted else 0
        results = [x.clone() for x in self.run(inputs, first, 1)]
        self.raise_if_faulted()
        return results

    def run(self, inputs: Sequence[Tensor], first: int = 0, count: int = 1) -> list[Tensor]:
        """Run so many rounds, and return the results of the last. The next call overwrites them."""
        self.take(inputs)
        self.launch(first, count)
        for i in self._changed:
            inputs[i].detach().copy_(self._inputs[i])
        return self._outputs

    def take(self, inputs: Sequence[Tensor]) -> None:
        """Copy the inputs to where `launch` reads them."""
        if self._used:
            torch._foreach_copy_(self._taken, [inputs[i].detach() for i in self._used])

    def launch(self, first: int, count: int) -> list[Tensor]:
        # `share_memory_` and `resize_` move a tensor's memory.
        if (addresses := [x.data_ptr() for x in self._given]) != self._addresses:
            self._addresses, (self._once, self._each_round) = addresses, self._link()
            self._outputs = [self._tensor(x) for x in self._results]
        for call in self._once:
            call(0, 1)
        rounds = [(first, count)] if self._loops_by_itself else [(i, 1) for i in range(first, first + count)]
        for start, length in rounds:
            for call in self._each_round:
                call(start, length)
        return self._outputs

    def raise_if_faulted(self) -> None:
        """Raise `Fault` if a target that cannot do so at once has found one."""

    _loops_by_itself: bool
    """Whether a round is one call, which can run all rounds."""

    def _plan(self, once: Sequence[Step], each_round: Sequence[Step]) -> None:
        """Build the steps, and call `_allocate`."""
        raise NotImplementedError

    def _link(self) -> tuple[list[Call], list[Call]]:
        """Return the calls that run once, and those of each round, with the tensors' current addresses."""
        raise NotImplementedError

    def _allocate(
        self,
        once: Sequence[Collection[Buffer]],
        each_round: Sequence[Collection[Buffer]],
        kind: Callable[[Buffer], Hashable] = lambda buffer: None,
    ) -> None:
        """Give memory to the buffers of each step. What was freed last is reused first, as it is in the cache.

        Args:
            kind: only buffers of the same size and kind share memory.
        """
        lasting = [x.load.buffer for x in self._results]
        lasting += {x for step in once for x in step} & {x for step in each_round for x in step}
        uses = [*once, *each_round, lasting]
        last = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        free: dict[Hashable, list[torch.UntypedStorage]] = defaultdict(list)
        for i, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.storage is not None:
                    self._memory[buffer] = buffer.storage
                elif buffer not in self._memory:
                    spare = free[buffer.nbytes, kind(buffer)]
                    self._memory[buffer] = (
                        spare.pop() if spare else torch.UntypedStorage(buffer.nbytes, device=self.device)
                    )
            for buffer in dict.fromkeys(buffers):
                if last[buffer] == i and buffer.storage is None:
                    free[buffer.nbytes, kind(buffer)].append(self._memory[buffer])

    def _in_torch(self, step: TorchCall) -> Call:
        arguments, named, results = tree_map_only(Value, self._tensor, (step.arguments, step.named, step.results))
        if step.operation is torch.ops.aten.bmm.default:
            return lambda *_: torch.bmm(*arguments, out=results[0])  # type: ignore[return-value]

        def call(*_: int) -> None:
            found = step.operation(*arguments, **named)
            for kept, x in zip(results, [found] if isinstance(found, Tensor) else tree_leaves(found), strict=False):
                if kept is not None and x is not None:
                    if kept.shape != x.shape:
                        raise Fault(f"{step.operation} gives a result of another shape than it did in the trace")
                    kept.copy_(x)

        return call

    def _tensor(self, value: Value) -> Tensor:
        layout, storage = value.load.layout, self._memory[value.load.buffer]
        empty = torch.empty(0, dtype=layout.dtype, device=self.device)
        return empty.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def buffers_of(step: Step) -> list[Buffer]:
    return [access.buffer for access in step.accesses]


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors if x.numel()}
