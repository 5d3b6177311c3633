"""Run a function before it is traced, and undo that. It fills caches, and shows what the function reads in Python."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl.compile.errors import NotCompiled, place_of
from marl.compile.journal import Journal
from marl.compile.python_values import PythonValues
from marl.compile.tracing import Function
from marl.compile.verifying import Trial, outside
from marl.randomness import global_seed, python_generators


@contextlib.contextmanager
def rehearsed(
    function: Function, inputs: Sequence[Tensor], device: torch.device, trial: Trial
) -> Iterator[PythonValues]:
    """Call the function twice, and yield the Python values that it reads. No tensor and no generator is changed.

    What the first call changed in Python is kept, as it may be a cache, unless the block raises `NotCompiled`.
    """
    first, second = PythonValues(), PythonValues()
    try:
        outcomes = [_outcome(function, inputs, device, trial, values) for values in (first, second)]
        lasting = second.lasting(first)
        if name := second.changed_among(lasting):
            raise NotCompiled(f"it changes {name} in Python, not in a tensor")
        if (name := first.changed_among(lasting)) and not _alike(*outcomes):
            raise NotCompiled(f"its first call differs from the next, and changes {name} in Python")
        del outcomes, second
        yield lasting
    except NotCompiled:
        first.restore()
        raise


def _outcome(
    function: Function, inputs: Sequence[Tensor], device: torch.device, trial: Trial, values: PythonValues
) -> list[Tensor]:
    """Return the function's results and what it changed, but for weights, which Adam moves by rounding errors too."""
    with global_seed(0, device), Journal() as journal:
        generators = python_generators()
        # A GPU's backward pass would run its hooks in another thread, where nothing records what they read.
        with torch.autograd.set_multithreading_enabled(False), _NoDataAssignment(), values.recording():
            results = function(*inputs)
        if python_generators() != generators:
            raise NotCompiled("it draws from `random` or NumPy, which would give one number for good. Draw with torch")
        named = next(iter(trial.calls())).values()
        others = outside([x for x, _ in journal.written.values() if not x.requires_grad], named)
        return [x.detach().clone() for x in (*results, *named, *others)]


class _NoDataAssignment(TorchFunctionMode):
    """`tensor.data = other` is no operation, so it could be neither traced nor undone."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__set__" and function.__self__.__name__ == "data":
            raise NotCompiled(f"it assigns a tensor's `.data` ({place_of(traceback.extract_stack())}). Use `copy_`")
        return function(*args, **kwargs or {})


def _alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether they are equal, but for the order of a GPU's sums."""
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    return all(a.double().allclose(b.double(), 1e-3, 1e-5, equal_nan=True) for a, b in zip(first, second, strict=True))
