"""Tensors as expressions for one element, which are computed only when they are stored."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Buffer:
    """Memory of a compiled program. Unless it is a given tensor's, it is reused once its last reader has run."""

    nbytes: int
    storage: torch.UntypedStorage | None = None


@dataclass(eq=False)
class Constant:
    value: float
    dtype: torch.dtype


@dataclass(eq=False)
class Load:
    """An element of a buffer.

    Attributes:
        layout: a meta tensor with the element's dtype, strides and offset.
        shift: a further offset in elements, by which an operation indexes.
    """

    buffer: Buffer
    layout: Tensor
    shift: "Expression | None" = None

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @functools.cached_property
    def place(self) -> tuple[object, ...]:
        """Equal for two loads of the same elements."""
        strides = tuple(
            stride * (size > 1) for size, stride in zip(self.layout.shape, self.layout.stride(), strict=True)
        )
        return self.buffer, self.dtype, self.layout.storage_offset(), strides, self.shift


@dataclass(eq=False)
class Operation:
    """`code` is C++ with a `{0}` and so on for the arguments. `cost` is roughly in instructions."""

    code: str
    arguments: Sequence["Expression"]
    dtype: torch.dtype
    cost: int = 1


Expression = Constant | Load | Operation


def parts(*expressions: Expression) -> Iterator[Expression]:
    """Every distinct part of the expressions, after the parts that it is made of."""
    seen: set[Expression] = set()

    def visit(own: Expression) -> Iterator[Expression]:
        if own not in seen:
            seen.add(own)
            if isinstance(own, Operation):
                for part in own.arguments:
                    yield from visit(part)
            elif isinstance(own, Load) and own.shift:
                yield from visit(own.shift)
            yield own

    for expression in expressions:
        yield from visit(expression)


@dataclass(eq=False)
class Value:
    """A tensor. Every load in its expression has the tensor's own shape."""

    expression: Expression
    shape: Sequence[int]

    @property
    def dtype(self) -> torch.dtype:
        return self.expression.dtype

    @property
    def stored(self) -> bool:
        """Whether it is a strided view of a buffer."""
        return isinstance(self.expression, Load) and not self.expression.shift

    @property
    def load(self) -> Load:
        assert isinstance(self.expression, Load)
        return self.expression

    @property
    def cost(self) -> int:
        return sum(own.cost for own in parts(self.expression) if isinstance(own, Operation))

    @property
    def may_fail(self) -> bool:
        """Whether computing it can find an index out of range or a division by zero."""
        return any(isinstance(part, Operation) and "bad)" in part.code for part in parts(self.expression))

    @property
    def in_short_rows(self) -> bool:
        """Whether a loop over it is long, but cannot fill a vector, as it broadcasts or slices along a short axis."""
        sizes = [size for size in self.shape if size > 1]
        flat = all(not x.shift and (x.layout.is_contiguous() or not any(x.layout.stride())) for x in self.loads())
        return not flat and math.prod(sizes) >= 256 and sizes[-1] < 16

    def loads(self) -> list[Load]:
        return [own for own in parts(self.expression) if isinstance(own, Load)]

    def viewed(self, view: Callable[[Tensor], Tensor], shape: Sequence[int]) -> "Value":
        """Apply a view to every load. Raises torch's RuntimeError if the strides of one do not allow that."""
        done: dict[Expression | None, Expression] = {}
        for own in parts(self.expression):
            if isinstance(own, Load):
                done[own] = Load(own.buffer, view(own.layout), done.get(own.shift))
            elif isinstance(own, Operation):
                done[own] = dataclasses.replace(own, arguments=[done[x] for x in own.arguments])
            else:
                done[own] = own
        return Value(done[self.expression], shape)


def in_buffer(like: Tensor, buffer: Buffer | None = None) -> Value:
    """A value with the layout of `like` in its buffer, or with its strides in a new one."""
    shape, strides, offset = like.shape, like.stride(), like.storage_offset() if buffer else 0
    if buffer is None:
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        buffer = Buffer((last + 1) * like.itemsize if like.numel() else 0)
    whole = torch.empty(buffer.nbytes // like.itemsize, dtype=like.dtype, device="meta")
    return Value(Load(buffer, whole.as_strided(shape, strides, offset)), shape)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Value:
    """A value in a new buffer."""
    layout = torch.empty(shape, dtype=dtype, device="meta")
    return Value(Load(Buffer(layout.nbytes), layout), layout.shape)
