"""Compile a traced graph: to C++ loops on a CPU, and with Inductor to Triton kernels on a GPU. Both are cached."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marl.compile.cpu.program import Program
from marl.compile.tracing import Function, Trace

GPU_OPTIONS: dict[str, Any] = {
    "deterministic": True,  # Otherwise the order of a sum would depend on which kernel autotuning picks.
    "fallback_random": True,  # Otherwise it draws other numbers than torch does.
    # `standalone_compile` turns this on. It runs each kernel on made-up inputs, whose indices are out of range.
    "triton.autotune_at_compile_time": False,
}


def build(traced: Trace, inputs: Sequence[Tensor], device: torch.device) -> Function:
    """Compile the traced function for contiguous inputs with the shapes of `inputs`."""
    return triton_kernels(traced, inputs) if device.type == "cuda" else Program(traced, inputs)


def triton_kernels(traced: Trace, inputs: Sequence[Tensor]) -> Function:
    """Compile for a GPU with `standalone_compile`, which unlike `torch._inductor.compile` uses the FX graph cache."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TensorFloat32")  # It recommends TF32, which is less precise than fp32.
        kernels = torch._inductor.standalone_compile(
            traced.graph,
            [*traced.captured, *inputs],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": GPU_OPTIONS},
        )
    return torch.no_grad()(lambda *xs: kernels(*traced.captured, *xs))
