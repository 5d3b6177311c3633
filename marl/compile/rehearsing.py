"""Run a function before it is traced, and undo that. It fills caches, and shows what the function reads in Python."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from marl.compile.aliases import returns_alias, written_arguments
from marl.compile.errors import NotCompiled
from marl.compile.python_values import PythonValues
from marl.compile.tracing import Function
from marl.compile.verifying import Trial, outside
from marl.randomness import global_seed, python_generators


class Journal(TorchDispatchMode):
    """Undoes, at the end of its block, all changes in place to tensors from before the block.

    Attributes:
        written: by the id of each storage that was changed, a tensor in it and a copy of the storage as it was.
    """

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[int, tuple[Tensor, torch.UntypedStorage]] = {}
        self._created: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in written_arguments(operation, args, kwargs or {}):
            if (key := x.untyped_storage()._cdata) not in self._created and key not in self.written:
                self.written[key] = x, x.untyped_storage().clone()
        result = operation(*args, **kwargs or {})
        if not returns_alias(operation) or operation is torch.ops.aten.lift_fresh.default:
            results = [result] if isinstance(result, Tensor) else tree_leaves(result)
            self._created.update(x.untyped_storage()._cdata for x in results if isinstance(x, Tensor))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for x, before in self.written.values():
            x.untyped_storage().copy_(before)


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
        with values.recording():
            results = function(*inputs)
        if python_generators() != generators:
            raise NotCompiled("it draws from `random` or NumPy, which would give one number for good. Draw with torch")
        named = next(iter(trial.calls())).values()
        others = outside([x for x, _ in journal.written.values() if not x.requires_grad], named)
        return [x.detach().clone() for x in (*results, *named, *others)]


def _alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether they are equal, but for the order of a GPU's sums."""
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    return all(a.double().allclose(b.double(), 1e-3, 1e-5, equal_nan=True) for a, b in zip(first, second, strict=True))
