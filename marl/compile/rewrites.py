"""Operations put in a form that Inductor gets right, that a GPU can record, or that the CPU compiler knows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from marl.compile.cpu.decompositions import DECOMPOSITIONS
from marl.splitmix import SPELT_OUT

aten = torch.ops.aten
Table = dict[Any, Callable[..., Tensor]]


def baddbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is added by the kernel of the activation, not copied into the output beforehand."""
    return torch.bmm(a, b) + bias if beta == alpha == 1 else NotImplemented


def put_where(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    """`x.index_put_([mask], number)`, without counting the mask's entries on the host."""
    mask, *others = indices
    if others or mask is None or mask.dtype != torch.bool or value.ndim or accumulate:
        return NotImplemented
    return x.copy_(torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), value, x))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """`torch.nn.functional.one_hot` by comparison."""
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    _require_indices(tensor, num_classes)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _require_indices(index: Tensor, size: int) -> None:
    torch._assert_async(((index >= 0) & (index < size)).all(), f"An index is outside 0..{size - 1}.")


def scatter(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """A one-hot by comparison, which fuses. Inductor does that too, but in torch 2.11 it loses the dtype."""
    dim %= max(x.ndim, 1)
    if index.shape != (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        return NotImplemented
    _require_indices(index, x.shape[dim])
    places = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    return x.masked_fill(index == places, value)


def scatter_in_place(x: Tensor, *arguments: Any) -> Tensor:
    return NotImplemented if (result := scatter(x, *arguments)) is NotImplemented else x.copy_(result)


def rewrites_for(device: torch.device, fused: bool) -> Table:
    if not fused:
        return FOR_CUDA_GRAPHS
    return FOR_CUDA_GRAPHS | (FOR_CPU if device.type == "cpu" else FOR_TRITON)


FOR_CUDA_GRAPHS: Table = {aten.index_put_.default: put_where}
_FOR_FUSING: Table = {aten.scatter.value: scatter, aten.scatter_.value: scatter_in_place, aten.baddbmm.default: baddbmm}
FOR_TRITON: Table = _FOR_FUSING | SPELT_OUT
FOR_CPU: Table = _FOR_FUSING | DECOMPOSITIONS
