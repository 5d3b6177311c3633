"""Capture a function as a CUDA graph, which replays all its kernel launches in one call."""

import gc
import warnings
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from marl.compile.tracing import Function

Call = Callable[[], Sequence[Tensor]]


class Recorder:
    """Captures the CUDA graphs of one run. They never run at the same time, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        # Destroying one would free the workspace that cuBLAS has for this stream, which the others use too.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, call: Call) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Run `call` once to warm up, then capture it. Return a replay function and the graph's output tensors."""
        torch.cuda.synchronize()
        graph, strictness, collecting = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode(), gc.isenabled()
        self._graphs.append(graph)
        gc.disable()  # Freeing an earlier run's graph would break this capture.
        try:
            # Warm up, since libraries initialise on a stream's first use. A host synchronisation raises an ordinary
            # error here; during capture it would break both the capture and the GPU's random generator.
            with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
                try:
                    call()
                finally:
                    torch.cuda.set_sync_debug_mode(strictness)
                    torch.cuda.synchronize()
            # Other threads, such as NCCL's, may go on using the GPU.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                results = call()
        finally:
            if collecting:
                gc.enable()
        return graph.replay, results


class Graph:
    """A function, replayed as a CUDA graph. Recording it runs it, so the caller must undo what it changes.

    The graph holds only addresses. So this object keeps the function, and with it every tensor that the graph reads.

    Args:
        used: the indices of the inputs that the function reads.
    """

    def __init__(self, record: Recorder, function: Function, inputs: Sequence[Tensor], used: Collection[int]) -> None:
        self._function, self._used = function, used
        self._inputs = [
            x.clone(memory_format=torch.contiguous_format) if i in used else x for i, x in enumerate(inputs)
        ]
        self._replay, self._results = record(self._call)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for i in self._used:
            self._inputs[i].copy_(inputs[i])
        self._replay()
        return self._results[0].clone().unbind() if self._stacked else [x.clone() for x in self._results]

    def _call(self) -> Sequence[Tensor]:
        results = self._function(*self._inputs)
        # Then one launch copies them all.
        self._stacked = len(results) > 1 and len({(x.shape, x.dtype) for x in results}) == 1
        return [torch.stack(list(results))] if self._stacked else results
