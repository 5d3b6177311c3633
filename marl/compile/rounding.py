"""Run torch's operations with other rounding errors, to see which results rounding alone decides.

Compiled code adds in another order, and has its own `exp` and `tanh`. A last bit can then flip a sampled action or a
ReLU, and a gradient that should be 0 is nothing but rounding error. This is stochastic arithmetic (Vignes 1993).
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_SUMS = _PRODUCTS | {"sum", "mean", "cumsum", "mv", "dot", "convolution", "addcmul", "lerp"}
_SUMS |= {"index_add", "scatter_add", "embedding_dense_backward"}
"""Their error is in proportion to the sum of their terms' sizes, however small the result."""
_FUNCTIONS = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "silu", "softplus", "pow", "rsqrt", "_softmax"}
_FUNCTIONS |= {"sqrt", "linalg_vector_norm", "tanh_backward", "sigmoid_backward"}
"""Their error is in proportion to the result. Even torch's `sqrt` does not always give the nearest float."""
_CENTRED = {"_log_softmax", "native_layer_norm"}
"""They subtract numbers of about 1."""
_CANCELLING = {"_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward"}
_CANCELLING |= {"var_mean", "var", "std"}
"""They subtract numbers of about the size of their first argument."""


class OtherRounding(TorchDispatchMode):
    """Adds a random error to each result that compiled code may round otherwise.

    Args:
        size: the largest error, in units of the last place.
        tf32: whether the factors of matrix products have only TF32's 10 bits.
    """

    def __init__(self, seed: int, size: float, tf32: bool = False) -> None:
        super().__init__()
        self._size, self._tf32 = size, tf32
        self._generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation._schema.name.removeprefix("aten::").removesuffix("_"), kwargs or {}
        reals = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
        scale: Tensor | float | None = None
        if self._tf32 and name in _PRODUCTS:
            # Triton cuts the bits off, so part of the error is common to all.
            errors = ((self._noise(x) + self._noise(x.new_empty(()))) * self._size * 2**-10 for x in args[-2:])
            args = *args[:-2], *(x + x * error.to(x.dtype) for x, error in zip(args[-2:], errors, strict=True))
        if name in _SUMS and reals and "out" not in kwargs and not all(x.equal(x.round()) for x in reals):
            if name == "cumsum" and not operation._schema.is_mutable:
                # Disturb its terms, so that it still rises. Else a draw would seldom get past a tiny probability.
                terms = args[0]
                error = self._noise(terms) * 2 * torch.finfo(terms.dtype).eps * self._size
                return operation(terms + terms * error.to(terms.dtype), *args[1:], **kwargs)
            scale = operation(*tree_map_only(Tensor, lambda x: x.abs() if x.is_floating_point() else x, args), **kwargs)
        elif reals and name in _FUNCTIONS | _CENTRED | _CANCELLING:
            scale = reals[0].abs().mean() if name in _CANCELLING else float(name in _CENTRED)
        result = operation(*args, **kwargs)
        if scale is None:
            return result
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and x.is_floating_point():
                # Products in fewer bits add in fp32, and round once. In place, as activations are large.
                wide = torch.promote_types(x.dtype, torch.float32)
                error = x.abs().to(wide).add_(scale).mul_(torch.finfo(wide).eps * self._size)
                if x.itemsize < 4:
                    error += x.abs() * torch.finfo(x.dtype).eps
                x.add_(error.mul_(self._noise(x)).nan_to_num_(0, 0, 0).to(x.dtype))
        return result

    def _noise(self, like: Tensor) -> Tensor:
        device = like.device if like.is_cuda else torch.device("cpu")
        noise = torch.rand(like.shape, generator=self._generator_on(device), device=device)
        return noise.to(like.device).mul_(2).sub_(1)
