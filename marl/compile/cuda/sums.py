"""Split long reductions into stages, so that many threads share them and always add in the same order."""

import dataclasses
import math
from collections.abc import Sequence

from marl.compile.lowering.steps import Axis, Loop, Step, merged
from marl.compile.lowering.values import Load, contiguous
from marl.compile.target import Target

_SPLIT = ("sum", "dot", "amax", "amin", "any", "all")


def in_stages(steps: Sequence[Step], target: Target) -> list[Step]:
    return [stage for step in steps for stage in (_stages(step, target, True) if isinstance(step, Loop) else [step])]


def _stages(loop: Loop, target: Target, by_rows: bool) -> list[Loop]:
    """With `by_rows`, each block of the kernel that computes the terms first adds up those of its own rows."""
    if not loop.reduces or loop.reduction not in _SPLIT or _is_short(loop, target):
        return [loop]
    axes = list(loop.axes)
    if loop.reduction == "dot" and target.seeds > 1:  # The member belongs before the rows.
        member = next((axis for axis in axes if not axis.serial), None)
        axes.sort(key=lambda axis: axis is not member)
    at = next(i for i, axis in enumerate(axes) if axis.serial)
    outside, blocks = math.prod(axis.size for axis in axes[:at]), target.seeds * target.blocks_per_seed
    shares = blocks // outside if by_rows and blocks % outside == 0 else 1
    remainder = None
    if 1 < shares < loop.count and axes[at].size % shares == 0 and loop.size * shares <= 2**22:
        kept, rest = axes[at].split(axes[at].size // shares)
        axes[at : at + 1] = dataclasses.replace(kept, serial=False), rest
    else:
        at = max((i for i, axis in enumerate(axes) if axis.serial), key=lambda i: axes[i].size)
        shares = _shares(axes[at].size, math.isqrt(loop.count))
        rest, kept = axes[at].split(shares)  # Neighbouring threads read neighbouring elements.
        if axes[at].size % shares:
            remainder = axes[at].size % shares, axes[at].size - axes[at].size % shares
        axes[at : at + 1], at = (rest, dataclasses.replace(kept, serial=False)), at + 1
    return _two_stages(loop, axes, at, remainder, target)


def _is_short(loop: Loop, target: Target) -> bool:
    """Whether there are enough totals to keep the threads busy for so many terms."""
    if target.acting and (loop.reduction == "dot" or loop.count <= 128):
        return loop.count <= 1024
    return loop.count <= 32 or (loop.count <= 512 and loop.size >= 2048) or (loop.count <= 2048 and loop.size >= 2**16)


def _shares(size: int, wanted: int) -> int:
    """Return a divisor of `size` near `wanted` if there is one, and else `wanted`."""
    wanted = min(size, wanted)
    near = [n for n in range(max(2, wanted // 2), 2 * wanted + 1) if size % n == 0]
    return min(near, key=lambda n: abs(n - wanted), default=wanted)


def _two_stages(loop: Loop, axes: list[Axis], at: int, remainder: tuple[int, int] | None, target: Target) -> list[Loop]:
    """Keep a partial total for each step of `axes[at]`, and then reduce those.

    Args:
        remainder: how many steps of the split axis are left over, and the first of them. They get totals of their own.
    """
    sizes = [
        axis.size + (remainder[0] if remainder and i == at else 0) for i, axis in enumerate(axes) if not axis.serial
    ]
    partial = contiguous(sizes, loop.value.dtype).load
    steps = iter(partial.layout.stride())
    strides = [0 if axis.serial else next(steps) for axis in axes]
    first_axes = [Axis(a.size, (*a.strides[:-1], stride), a.serial) for a, stride in zip(axes, strides, strict=True)]
    first = Loop(loop.value, [*loop.loads[:-1], partial], [*loop.offsets[:-1], 0], merged(first_axes), loop.reduction)
    found = _stages(first, target, False)
    if remainder:
        left, start = remainder
        last = [
            dataclasses.replace(a, size=left if i == at else a.size) for i, a in enumerate(first_axes) if i != at - 1
        ]
        offsets = [offset + start * step for offset, step in zip(loop.offsets[:-1], axes[at].strides, strict=False)]
        offsets.append(axes[at].size * strides[at])
        found += _stages(Loop(loop.value, first.loads, offsets, merged(last), loop.reduction), target, False)
    lengths = iter(sizes)
    second_axes = [
        Axis(next(lengths), (stride, axis.strides[-1]), i == at)
        for i, (axis, stride) in enumerate(zip(axes, strides, strict=True))
        if not axis.serial
    ]
    terms, reduction = Load(partial.buffer, partial.layout), "sum" if loop.reduction == "dot" else loop.reduction
    second = Loop(terms, [terms, loop.target], [0, loop.offsets[-1]], merged(second_axes), reduction)
    return found + _stages(second, target, False)
