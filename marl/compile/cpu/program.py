"""Build the steps of a traced graph into machine code, give them memory, and run them."""

import array
import ctypes
import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from marl.compile.cpu.lowering import Lowering
from marl.compile.cpu.steps import Kernel, TorchCall
from marl.compile.cpu.values import Buffer, Load, Value
from marl.compile.errors import Fault, NotCompiled
from marl.compile.tracing import Trace
from marl.kernels import toolchain

LOOPS_IN_A_LIBRARY = 32
"""Several libraries are built side by side."""
FLAGS = ["-ffp-contract=off", *toolchain.PROCESSOR]
"""Products and sums round as they do in torch's own operations."""


class Program:
    """Does what a traced graph does, on inputs with the shapes of `inputs`. The results are new tensors."""

    def __init__(self, traced: Trace, inputs: Sequence[Tensor]) -> None:
        self._inputs = [torch.empty_like(x) for x in inputs]
        self._used, self._changed = traced.used_inputs(), traced.changed_inputs()
        if _storages(inputs[i] for i in self._used) & _storages(traced.changed()):
            raise NotCompiled("it changes a tensor that is also its input")
        lowered = Lowering(traced.graph.graph, [*traced.captured, *self._inputs])
        self.steps, self._results = lowered.steps, lowered.results
        self._kernels = _build(step.code for step in self.steps if isinstance(step, Kernel))
        self._memory = _allocate([*(step.buffers() for step in self.steps), [x.load.buffer for x in self._results]])
        self._given = [x.untyped_storage() for x in traced.captured]
        self._addresses: list[int] | None = None

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # `share_memory_` and `resize_` move a tensor's memory.
        if (addresses := [x.data_ptr() for x in self._given]) != self._addresses:
            self._addresses, self._calls = addresses, self._link()
            self._outputs = [self._tensor(x) for x in self._results]
        for i in self._used:
            self._inputs[i].copy_(inputs[i])
        for call in self._calls:
            call()
        for i in self._changed:
            inputs[i].copy_(self._inputs[i])
        return [x.clone() for x in self._outputs]

    def _link(self) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        for native, group in itertools.groupby(self.steps, lambda step: isinstance(step, Kernel)):
            steps: list[Any] = list(group)
            calls += [self._native(steps)] if native else map(self._in_torch, steps)
        return calls

    def _native(self, steps: Sequence[Kernel]) -> Callable[[], None]:
        table = array.array("q")
        for step in steps:
            table.extend([self._kernels[step.code], len(step.words), step.length, *map(self._word, step.words)])
        return functools.partial(_run, table, len(steps))

    def _word(self, word: Load | float) -> int:
        if isinstance(word, Load):
            return self._memory[word.buffer].data_ptr() + int(word.layout.storage_offset()) * word.dtype.itemsize
        return word if isinstance(word, int) else int(struct.unpack("q", struct.pack("d", word))[0])

    def _in_torch(self, step: TorchCall) -> Callable[[], None]:
        arguments, named, results = tree_map_only(Value, self._tensor, (step.arguments, step.named, step.results))

        def call() -> None:
            found = step.operation(*arguments, **named)
            for kept, x in zip(results, [found] if isinstance(found, Tensor) else tree_leaves(found), strict=False):
                if kept is not None and x is not None:
                    if kept.shape != x.shape:
                        raise Fault(f"{step.operation} gives a result of another shape than it did in the trace")
                    kept.copy_(x)

        return call

    def _tensor(self, value: Value) -> Tensor:
        layout, storage = value.load.layout, self._memory[value.load.buffer]
        empty = torch.empty(0, dtype=layout.dtype, device="cpu")
        return empty.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors if x.numel()}


def _run(table: "array.array[int]", count: int) -> None:
    numbers = table.buffer_info()[0], count, torch.get_num_threads()
    if toolchain.kernels().run(*map(ctypes.c_long, numbers)):
        raise Fault("it found an index out of range, an integer divided by zero or a false assertion")


def _build(codes: Iterable[str]) -> dict[str, int]:
    """The address of each kernel."""
    distinct = list(dict.fromkeys(codes))
    loops = [code for code in distinct if not code.isidentifier()]
    count = -(-len(loops) // LOOPS_IN_A_LIBRARY)

    def library(own: list[str]) -> dict[str, Any]:
        source = "".join(code.replace("LOOP", f"loop_{i}") for i, code in enumerate(own))
        built = toolchain.load(f'#include "arithmetic.h"\n{source}', FLAGS)
        return {code: getattr(built, f"loop_{i}") for i, code in enumerate(own)}

    functions = {code: getattr(toolchain.kernels(), code) for code in distinct if code.isidentifier()}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for found in pool.map(library, [loops[i::count] for i in range(count)]):
            functions |= found
    return {code: ctypes.cast(function, ctypes.c_void_p).value or 0 for code, function in functions.items()}


def _allocate(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, torch.UntypedStorage]:
    """Memory for the buffers of each step. The memory that was freed last is reused first, as it is in the cache."""
    last = {buffer: i for i, own in enumerate(uses) for buffer in own}
    memory: dict[Buffer, torch.UntypedStorage] = {}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for i, own in enumerate(uses):
        for buffer in own:
            if buffer.storage is not None:
                memory[buffer] = buffer.storage
            elif buffer not in memory:
                spare = free[buffer.nbytes]
                memory[buffer] = spare.pop() if spare else torch.UntypedStorage(buffer.nbytes, device="cpu")
        for buffer in dict.fromkeys(own):
            if last[buffer] == i and buffer.storage is None:
                free[buffer.nbytes].append(memory[buffer])
    return memory
