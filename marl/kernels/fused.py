"""A stacked MLP and a GRU cell, each as one differentiable kernel, in place of the torch operations that define it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack

import marl.kernels.ops  # noqa: F401  Registers the operations.

ENABLED: ContextVar[bool] = ContextVar("kernels", default=False)
"""Training sets it. Evaluation does not, so a score does not depend on whether a machine has a compiler."""
ACTIVATIONS = ("relu", "tanh")
WIDEST, LARGEST, DEEPEST = 384, 2**18, 65
"""The most outputs and weights of a layer, and the most layers. Larger weights leave the cache, and BLAS is faster."""

Plain = Callable[..., Tensor]
"""The same function in torch operations. It takes the tensors that the kernel does."""


@contextlib.contextmanager
def switched(on: bool) -> Iterator[None]:
    token = ENABLED.set(on)
    try:
        yield
    finally:
        ENABLED.reset(token)


def mlp(plain: Plain, activation: str, x: Tensor, *parameters: Tensor) -> Tensor:
    """`plain(x, *parameters)`, for `x[member, row, n_in]` and each layer's weight and bias."""
    if activation in ACTIVATIONS and 2 < len(parameters) <= 2 * DEEPEST and _usable(x, *parameters):
        widths = [x.shape[2], *(weight.shape[2] for weight in parameters[::2])]
        if _fit(parameters, len(x), widths[:-1], widths[1:]):
            return _apply(_MLP, plain, ACTIVATIONS.index(activation), x, *parameters)
    return plain(x, *parameters)


def gru(plain: Plain, x: Tensor, state: Tensor | None, *parameters: Tensor) -> Tensor:
    """`plain(x, state, *parameters)`, with the input's layer and then the state's. No state counts as zeros."""
    size = parameters[2].shape[1]
    fitting = state is None or (state.shape == (*x.shape[:2], size) and _usable(state))
    if fitting and _usable(x, *parameters) and _fit(parameters, len(x), [x.shape[2], size], [3 * size] * 2):
        return _apply(_GRU, plain, None, x, state, *parameters)
    return plain(x, state, *parameters)


def _usable(*tensors: Tensor) -> bool:
    if not ENABLED.get() or torch.is_autocast_enabled("cpu") or torch.autograd.forward_ad._current_level >= 0:
        return False
    transforms = get_interpreter_stack() or ()
    return all(own.key() == TransformType.Vmap for own in transforms) and all(
        x.dtype == torch.float32 and x.is_cpu and x.ndim == 3 and x.numel() for x in tensors
    )


def _fit(parameters: Sequence[Tensor], members: int, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
    return all(
        weight.shape == (members, n, m) and bias.shape == (members, 1, m) and m <= WIDEST and n * m <= LARGEST
        for weight, bias, n, m in zip(parameters[::2], parameters[1::2], inputs, outputs, strict=True)
    )


def _apply(function: Any, plain: Plain, option: Any, *tensors: Tensor | None) -> Tensor:
    if get_interpreter_stack():
        return _UnderVmap.apply(function, plain, option, *tensors)
    if torch.is_grad_enabled():
        return function.apply(plain, option, *tensors)
    return function.run(False, option, *tensors)[0]


class _Fused(torch.autograd.Function):
    """`run` gives the result and what `differentiate` needs."""

    run: Callable[..., Any]
    differentiate: Callable[..., Any]

    @classmethod
    def forward(cls, ctx: Any, plain: Plain, option: Any, *tensors: Tensor) -> Tensor:
        result, saved = cls.run(any(ctx.needs_input_grad), option, *tensors)
        ctx.plain, ctx.option = plain, option
        ctx.save_for_backward(saved, *tensors)
        return result

    @classmethod
    def backward(cls, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (saved, *tensors), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            found = cls.differentiate(gradient, saved, needed[0], ctx.option, *tensors)
            return None, None, *(x if need else None for x, need in zip(found, needed, strict=True))
        # The gradient is itself to be differentiated. Views keep apart inputs that depend on each other.
        tensors = [x if x is None else x.view_as(x) for x in tensors]
        wanted = [x for x, need in zip(tensors, needed, strict=True) if need]
        found = iter(torch.autograd.grad(ctx.plain(*tensors), wanted, gradient, create_graph=True, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)


class _MLP(_Fused):
    @staticmethod
    def run(keep: bool, activation: int, x: Tensor, *parameters: Tensor) -> Any:
        return torch.ops.marl.mlp.default(x, parameters, activation, keep)

    @staticmethod
    def differentiate(gradient: Tensor, saved: Tensor, of_input: bool, activation: int, x: Tensor, *rest: Any) -> Any:
        return torch.ops.marl.mlp_backward.default(gradient, x, saved, rest, activation, of_input)


class _GRU(_Fused):
    @staticmethod
    def run(keep: bool, _: None, x: Tensor, state: Tensor | None, *parameters: Tensor) -> Any:
        return torch.ops.marl.gru.default(x, state, parameters, keep)

    @staticmethod
    def differentiate(gradient: Tensor, saved: Tensor, of_input: bool, _: None, x: Any, state: Any, *rest: Any) -> Any:
        return torch.ops.marl.gru_backward.default(gradient, x, state, saved, rest, of_input)


class _UnderVmap(torch.autograd.Function):
    """Makes further members of the dimension that `torch.vmap` maps over. Only `vmap` is ever called."""

    @staticmethod
    def forward(*_: Any) -> Any: ...

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None: ...

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], function: Any, plain: Plain, option: Any, *tensors: Any) -> Any:
        def folded(x: Tensor, dim: int | None) -> Tensor:
            return (x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)

        members = [x if x is None else folded(x, dim) for x, dim in zip(tensors, dims[3:], strict=True)]
        return _apply(function, plain, option, *members).unflatten(0, (info.batch_size, -1)), 0
