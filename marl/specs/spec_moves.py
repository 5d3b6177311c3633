"""Keep the `domain` and subclass of TorchRL's specs when they move to another device.

`Bounded.to` and `Unbounded.to` build a plain spec from the dtype, which drops both, so a discrete action of floats
would become continuous. TorchRL calls them itself, when a spec is set on an env and in `env.to`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.data import Bounded, TensorSpec, Unbounded

Move = Callable[[TensorSpec, Any], TensorSpec]


@contextlib.contextmanager
def faithful_moves() -> Iterator[None]:
    """Mend `Bounded.to` and `Unbounded.to` while marl builds an env or reads its specs, and put them back after."""
    before = {kind: kind.to for kind in (Bounded, Unbounded)}
    for kind, move in before.items():
        kind.to = keeping_class_and_domain(move)
    try:
        yield
    finally:
        for kind, move in before.items():
            kind.to = move


def keeping_class_and_domain(move: Move) -> Move:
    """Wrap the `to` of a spec. Casts to another dtype are not affected."""

    @functools.wraps(move)
    def to(self: TensorSpec, dest: Any) -> TensorSpec:
        moved = move(self, dest)
        if moved is not self and not isinstance(dest, torch.dtype):
            moved.__class__, moved.domain = type(self), self.domain
        return moved

    return to
