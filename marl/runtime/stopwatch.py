"""Measure the time that a run spends in each part of training."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch


class Stopwatch:
    """Accumulates seconds by part name. Time in a nested part is not counted in the enclosing one.

    It synchronises with the GPU at the end of each part, so parts must not be smaller than a rollout or an update.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start, counted = time.perf_counter(), self._total()
        yield
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)
        self.seconds[part] += time.perf_counter() - start - (self._total() - counted)

    @contextlib.contextmanager
    def in_turn(self, first: str, second: str) -> Iterator[Callable[[], None]]:
        """Time two consecutive parts. Yields a function to call when the first ends.

        On CUDA that moment is recorded as an event, so the CPU does not wait for the GPU between the parts.
        """
        with self(second):
            start, counted, ends = self._now(), self._total(), []
            yield lambda: ends.append((self._now(), self._total() - counted))
            ((end, within),) = ends
            self.seconds[first] += _between(start, end) - within

    @contextlib.contextmanager
    def shared(self, first: str, second: str, share: float) -> Iterator[None]:
        """Time two parts as one, and give this share of it to the first."""
        before = self.seconds[second]
        with self(second):
            yield
        moved = share * (self.seconds[second] - before)
        self.seconds[first] += moved
        self.seconds[second] -= moved

    def _now(self) -> Any:
        if self.device.type == "cuda":
            return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))
        if self.device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()

    def _total(self) -> float:
        return sum(self.seconds.values())


def _between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
