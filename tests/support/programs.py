"""Compile a function for each target, or replay its trace in Python where machine code would only cost time."""

import torch

from experiments.gpu.simulation import SimulatedGpu
from marl.compile.cpu.program import CpuProgram
from marl.compile.cuda.driver import Gpu
from marl.compile.cuda.program import CudaProgram
from marl.compile.target import Target
from marl.compile.tracing import trace

CPU, SIMULATED = Target(), Target(gpu=True, rows=8)


def compiled(function, *inputs, target=CPU, counted=False, device="cpu"):
    """On the CPU, a GPU's code is simulated."""
    device = inputs[0].device if inputs else torch.device(device)
    traced = trace(function, inputs, device, target)
    if not target.gpu:
        return CpuProgram(traced, inputs, target, counted)
    gpu = Gpu(device) if device.type == "cuda" else SimulatedGpu()
    return CudaProgram(traced, inputs, target, counted, gpu, torch.zeros(1, dtype=torch.int32, device=device))


class Interpreted:
    """In place of a program."""

    def __init__(self, function, counted):
        self.function, self.counted = function, counted

    def __call__(self, *inputs):
        return self.function(*inputs)

    def run(self, inputs, first, count):
        for i in range(first, first + count):
            results = self(torch.tensor([i])) if self.counted else self(*inputs)
        return results

    def raise_if_faulted(self):
        pass
