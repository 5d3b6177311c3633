"""Call a function that is written for one seed for every member of a stack."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_unflatten

from marl.errors import UserError
from marl.notices import log

# vmap runs the scatter of `one_hot` once for each member, which costs little and which no user can change.
warnings.filterwarnings("ignore", r"There is a performance drop.* aten::scatter_\.value", UserWarning)


class MemberMap:
    """Calls a function once for each member, with `torch.vmap` if that works and else in a loop."""

    def __init__(self, label: str, vectorised: bool = True) -> None:
        self.label, self.vectorised = label, vectorised
        self.why_not: str | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # So a network and its target say only once that they are slow.

    def __call__(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Every tensor in the inputs and in the result has the members as its first dimension."""
        leaves, structure = tree_flatten(inputs)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        result: list[Any] = []

        def one(*own: Tensor) -> list[Tensor]:
            result[:] = tree_flatten(function(*tree_unflatten(_with_tensors(leaves, own), structure)))
            return [x for x in result[0] if isinstance(x, Tensor)]

        # vmap has no rule for the fused kernels of attention, and CUDA's return tensors on the host.
        with sdpa_kernel(SDPBackend.MATH) if tensors[0].is_cuda or len(tensors[0]) > 1 else contextlib.nullcontext():
            outputs = self._map(one, tensors)
        return tree_unflatten(_with_tensors(result[0], outputs), result[1])

    def _map(self, one: Callable[..., list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors[0]) == 1:
            return [x.unsqueeze(0) for x in one(*(x.squeeze(0) for x in tensors))]
        cause = None
        if self.vectorised and not torch.compiler.is_exporting():
            try:
                return list(torch.vmap(one)(*tensors))
            except (RuntimeError, TypeError, ValueError) as error:
                if "randomness error mode" in str(error):
                    raise UserError(
                        f"{self.label} draws from torch's generator, so its result for one seed or agent would depend "
                        "on the others. Remove that, and dropout: marl samples the actions."
                    ) from None
                cause = str(error).partition("\n")[0].partition(". ")[0][:160]
        rows = [one(*own) for own in zip(*(x.unbind() for x in tensors), strict=True)]
        if cause:
            self.vectorised, self.why_not = False, cause
            log(f"{self.label} cannot be stacked ({cause}), so it runs once for each seed or agent, which is slower.")
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _with_tensors(leaves: Sequence[Any], tensors: Iterable[Tensor]) -> list[Any]:
    supply = iter(tensors)
    return [next(supply) if isinstance(x, Tensor) else x for x in leaves]
