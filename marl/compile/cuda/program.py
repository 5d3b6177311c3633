"""Schedule a program's steps as CUDA kernels, build them, and launch them."""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marl.compile.cuda.driver import CompilerCrashed, Gpu
from marl.compile.cuda.source import Source
from marl.compile.cuda.sums import in_stages
from marl.compile.errors import Fault
from marl.compile.lowering.steps import KernelCall, Step
from marl.compile.program import FAULT, Call, Program, buffers_of
from marl.compile.schedule import Kernel, Launch, launches
from marl.compile.target import Target
from marl.compile.tracing import Trace

MOST_LOOPS = 1500
"""In one kernel. After a crash of the compiler, it is tried with a third as many each time."""
MOST_BUFFERS = 500
"""A kernel's arguments may take 4,096 bytes."""


class CudaProgram(Program):
    """Nothing in it waits for the GPU, so it can be recorded as a CUDA graph.

    Args:
        faults: an int32 that kernels set to 1 where torch would raise an error. They then go on with harmless values.

    Attributes:
        once, each_round: the launches.
        sources: of the generated kernels among them.
    """

    def __init__(
        self, traced: Trace, inputs: Sequence[Tensor], target: Target, counted: bool, gpu: Gpu, faults: Tensor
    ) -> None:
        self._gpu, self._faults = gpu, faults
        super().__init__(traced, inputs, target, counted)

    def raise_if_faulted(self) -> None:
        if self._faults.item():
            self._faults.zero_()
            raise Fault(FAULT)

    def _plan(self, once: Sequence[Step], each_round: Sequence[Step]) -> None:
        once, each_round, most_loops = in_stages(once, self.target), in_stages(each_round, self.target), MOST_LOOPS
        while True:
            self.once, self.each_round = (launches(steps, self.target, most_loops) for steps in (once, each_round))
            self.sources = self._written([*self.once, *self.each_round])
            smaller = max((len(kernel.cuts) for kernel in self.sources), default=0) // 3
            if all(len(source.buffers) <= MOST_BUFFERS for source in self.sources.values()):
                try:
                    built = self._gpu.build(list(self.sources.values()))
                    break
                except CompilerCrashed:
                    if not smaller:
                        raise
            most_loops = smaller
        self._launchers = {
            kernel: self._gpu.load(source, code)
            for (kernel, source), code in zip(self.sources.items(), built, strict=True)
        }
        self._reals = {kernel: _packed(source).to(self.device) for kernel, source in self.sources.items()}
        self._loops_by_itself = len(self.each_round) == 1 and isinstance(self.each_round[0], Kernel)
        self._allocate(list(map(self._buffers, self.once)), list(map(self._buffers, self.each_round)))

    def _written(self, everything: Sequence[Launch]) -> dict[Kernel, Source]:
        users = Counter(buffer for launch in everything for buffer in {access.buffer for access in launch.accesses})
        needed = {buffer for buffer, count in users.items() if count > 1} | {x.load.buffer for x in self._results}
        return {kernel: Source(kernel, needed) for kernel in everything if isinstance(kernel, Kernel)}

    def _buffers(self, launch: Launch) -> list[Any]:
        return self.sources[launch].buffers if isinstance(launch, Kernel) else buffers_of(launch)

    def _link(self) -> tuple[list[Call], list[Call]]:
        return [self._call(launch) for launch in self.once], [self._call(launch) for launch in self.each_round]

    def _call(self, launch: Launch) -> Call:
        if isinstance(launch, Kernel):
            start, heads = self._launchers[launch], (self._reals[launch].data_ptr(), self._faults.data_ptr())
            addresses = [self._memory[buffer].data_ptr() for buffer in self.sources[launch].buffers]
            return lambda first, count: start((*heads, first, count, *addresses))
        if isinstance(launch, KernelCall):
            tensors = [self._tensor(x) if x else None for x in (*launch.rows, *launch.parameters)]
            layer = self._gpu.layer(launch, tensors, self.target.tf32)
            return lambda *_: layer()
        return self._in_torch(launch)


def _packed(source: Source) -> Tensor:
    """Return a kernel's real numbers as `Word`s."""
    singles = torch.tensor([float(x.value) for x in source.reals], dtype=torch.float64, device="cpu").float().tolist()
    words = [
        struct.pack("f4x", single) if x.dtype == torch.float32 else struct.pack("d", x.value)
        for x, single in zip(source.reals, singles, strict=True)
    ]
    return torch.frombuffer(bytearray(b"".join(words) or bytes(8)), dtype=torch.int64)
