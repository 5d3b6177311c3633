"""A stand-in for recording a CUDA graph, on the CPU. Like a real graph, it holds only addresses and frozen numbers.

What is allocated during the recording belongs to the graph. Any other tensor is used by its address, and a replay fails
if that memory has been freed. Reading a value on the host is an error while recording, as it is on CUDA.
"""

import torch
from torch import Tag, Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class FreedMemory(BaseException):
    """No `Exception`, because on a GPU nothing could catch it either."""


class Address:
    def __init__(self, x):
        self.storage, self.dtype = StorageWeakRef(x.untyped_storage()), x.dtype
        self.layout = x.storage_offset(), x.shape, x.stride()

    def tensor(self):
        if self.storage.expired():
            raise FreedMemory(f"The graph reads a freed tensor of shape {list(self.layout[1])}.")
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.pool = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if Tag.data_dependent_output in operation.tags:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
            new = [
                x if isinstance(x, Tensor) and x.untyped_storage()._cdata not in given else None
                for x in tree_leaves(result)
            ]
            self.pool.append(new)
            self.launches.append((operation, tree_map_only(Tensor, Address, (args, kwargs or {}))))
        return result

    @torch.no_grad()
    def replay(self):
        for (operation, addresses), outputs in zip(self.launches, self.pool, strict=True):
            args, kwargs = tree_map_only(Address, Address.tensor, addresses)
            for kept, x in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if kept is not None:
                    kept.copy_(x)


def record(call):
    """In place of a `Recorder`."""
    call()
    with Recording() as recording:
        results = call()
    return recording.replay, results
