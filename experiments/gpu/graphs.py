"""A stand-in for recording a CUDA graph, on the CPU. Like a real graph, it holds only addresses and frozen numbers.

What is allocated during the recording belongs to the graph. Any other tensor is used by its address, and a replay fails
if that memory has been freed. Reading a value on the host is an error while recording, as it is on CUDA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only


class FreedMemory(BaseException):
    """No `Exception`, because on a GPU nothing could catch it either."""


class Address:
    def __init__(self, x: Tensor) -> None:
        self.storage, self.dtype = StorageWeakRef(x.untyped_storage()), x.dtype
        self.layout = x.storage_offset(), x.shape, x.stride()

    def tensor(self) -> Tensor:
        if self.storage.expired():
            raise FreedMemory(f"The graph reads a freed tensor of shape {list(self.layout[1])}.")
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Counting(TorchDispatchMode):
    """Lists what would be launched: each operation that is no view, each kernel, and all that is in a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation._schema.name.removeprefix("aten::")
        if not operation.is_view and name not in ("_unsafe_view", "empty", "empty_like", "set_", "_local_scalar_dense"):
            self.names += [name] * (len(args[0]) if name == "_foreach_copy_" else 1)
        return operation(*args, **kwargs or {})

    def note(self, kernel: Callable[[], Any], names: Sequence[str]) -> None:
        self.names += names


class Recording(Counting):
    def __init__(self) -> None:
        super().__init__()
        self._launches: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Tag.data_dependent_output in operation.tags:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if not operation.is_view and operation is not torch.ops.aten.set_.source_Storage_storage_offset:
            given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
            results = tree_leaves(result)
            new = [x if isinstance(x, Tensor) and x.untyped_storage()._cdata not in given else None for x in results]
            addresses = tree_map_only(Tensor, Address, (args, kwargs or {}))
            self._launches.append(functools.partial(_again, operation, addresses, new))
        return result

    def note(self, kernel: Callable[[], Any], names: Sequence[str]) -> None:
        super().note(kernel, names)
        self._launches.append(kernel)

    def replay(self) -> None:
        launch(lambda: [kernel() for kernel in self._launches], self.names)


@torch.no_grad()
def launch(kernel: Callable[[], Any], names: Sequence[str] = ("kernel",)) -> None:
    """Run something that stands for these launches."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Counting):
            mode.note(kernel, names)
    with _disable_current_modes():
        kernel()


def record(call: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """In place of a `Recorder`."""
    call()
    with Recording() as recording:
        results = call()
    return recording.replay, results


def _again(operation: Any, addresses: Any, outputs: Sequence[Tensor | None]) -> None:
    args, kwargs = tree_map_only(Address, Address.tensor, addresses)
    for kept, x in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
        if kept is not None:
            kept.copy_(x)
