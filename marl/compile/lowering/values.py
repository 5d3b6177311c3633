"""Tensors as expressions for one element, which are computed only when they are stored."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Buffer:
    """Memory of a compiled program. Unless it is a given tensor's, it is reused once its last reader has run.

    Attributes:
        counts_up: whether it holds the integers from 0, and never changes.
    """

    nbytes: int
    storage: torch.UntypedStorage | None = None
    counts_up: bool = False


@dataclass(eq=False)
class Constant:
    value: float
    dtype: torch.dtype


@dataclass(eq=False)
class Index:
    """A number below `size`, by which a load moves `stride` elements."""

    expression: "Expression"
    size: int
    stride: int


@dataclass(eq=False)
class Load:
    """An element of a buffer.

    Attributes:
        layout: a meta tensor with the element's dtype, strides and offset.
        indices: further offsets, which are known only when the program runs.
    """

    buffer: Buffer
    layout: Tensor
    indices: tuple[Index, ...] = ()

    @property
    def offset(self) -> int:
        return int(self.layout.storage_offset())

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @functools.cached_property
    def place(self) -> tuple[object, ...]:
        """Equal for two loads of the same elements."""
        strides = tuple(
            stride * (size > 1) for size, stride in zip(self.layout.shape, self.layout.stride(), strict=True)
        )
        return self.buffer, self.dtype, self.offset, strides, self.indices


@dataclass(eq=False)
class Operation:
    """`code` is C++ with a `{0}` and so on for the arguments. `cost` is roughly in instructions."""

    code: str
    arguments: Sequence["Expression"]
    dtype: torch.dtype
    cost: int = 1


Expression = Constant | Load | Operation


ROUND = Operation("round", [], torch.int64, 0)
"""The number of the current round of a program that runs several."""


def parts(*expressions: Expression) -> list[Expression]:
    """Return every distinct part of the expressions, after the parts that it is made of."""
    found: dict[Expression, None] = {}

    def visit(part: Expression) -> None:
        if part not in found:
            if isinstance(part, Operation):
                for argument in part.arguments:
                    visit(argument)
            elif isinstance(part, Load):
                for index in part.indices:
                    visit(index.expression)
            found[part] = None

    for expression in expressions:
        visit(expression)
    return list(found)


@dataclass(eq=False)
class Value:
    """A tensor. Every load in its expression has the tensor's part shape."""

    expression: Expression
    shape: Sequence[int]

    @property
    def dtype(self) -> torch.dtype:
        return self.expression.dtype

    @property
    def stored(self) -> bool:
        """Whether it is a strided view of a buffer."""
        return isinstance(self.expression, Load) and not self.expression.indices

    @property
    def load(self) -> Load:
        assert isinstance(self.expression, Load)
        return self.expression

    @property
    def cost(self) -> int:
        return sum(part.cost for part in parts(self.expression) if isinstance(part, Operation))

    @property
    def is_counting(self) -> bool:
        """Whether it is a little arithmetic on indices and the round, which every loop may as well do for itself."""
        loads = self.loads()
        plain = self.uses_the_round or all(x.buffer.counts_up for x in loads)
        return plain and self.cost <= 12 and not any(x.indices for x in loads)

    @property
    def uses_the_round(self) -> bool:
        return ROUND in parts(self.expression)

    @property
    def may_fail(self) -> bool:
        """Whether computing it can find an index out of range or a division by zero."""
        return any(isinstance(part, Operation) and "bad)" in part.code for part in parts(self.expression))

    @property
    def in_short_rows(self) -> bool:
        """Whether a loop over it is long, but cannot fill a vector, as it broadcasts or slices along a short axis."""
        sizes = [size for size in self.shape if size > 1]
        flat = all(not x.indices and (x.layout.is_contiguous() or not any(x.layout.stride())) for x in self.loads())
        return not flat and math.prod(sizes) >= 256 and sizes[-1] < 16

    def loads(self) -> list[Load]:
        return [part for part in parts(self.expression) if isinstance(part, Load)]

    def viewed(self, view: Callable[[Tensor], Tensor], shape: Sequence[int]) -> "Value":
        """Apply a view to every load. Raises torch's RuntimeError if the strides of one do not allow that."""
        done: dict[Expression, Expression] = {}
        for part in parts(self.expression):
            if isinstance(part, Load):
                indices = tuple(Index(done[index.expression], index.size, index.stride) for index in part.indices)
                done[part] = Load(part.buffer, view(part.layout), indices)
            elif isinstance(part, Operation) and part.arguments:
                done[part] = Operation(part.code, [done[x] for x in part.arguments], part.dtype, part.cost)
            else:
                done[part] = part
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
