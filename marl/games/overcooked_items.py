"""What a cook can hold, or a counter or a pot can have in it, as one integer. 0 is nothing.

Items add up: two onions are `2 * ingredient(0)`, and a soup to serve is `PLATE + COOKED + 3 * ingredient(0)`. The bits
say whether there is a plate, whether it is cooked, how many ingredients there are, and how many of each kind.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

PLATE, COOKED, ONE = 1, 2, 4
FULL = 3 * ONE
"""The bits that count the ingredients. All are set in a full pot."""


def ingredient(kind: int) -> int:
    return ONE + _unit(kind)


def mixture(kinds: Iterable[int]) -> int:
    return sum(map(ingredient, kinds))


def kinds_in(item: int) -> list[int]:
    """Return the kind of each ingredient of an item."""
    return [kind for kind in range(10) for _ in range(item // _unit(kind) % 4)]


def is_ingredient(item: Tensor) -> Tensor:
    return item & FULL == ONE


def lacks(pot: Tensor, recipe: Tensor, single: Tensor) -> Tensor:
    """Return whether a pot has less of the `single` ingredient than the recipe."""
    bits = 3 * (single - ONE)
    return (pot & bits) < (recipe & bits)


class Parts:
    """Spells items `[...]` out as floats `[..., part]`: a plate, whether it is cooked, and the count of each kind."""

    def __init__(self, n_kinds: int, device: torch.device) -> None:
        units = [_unit(kind) for kind in range(n_kinds)]
        self._bits = torch.tensor([PLATE, COOKED, *(3 * unit for unit in units)], device=device)
        self._items = torch.tensor([ingredient(kind) for kind in range(n_kinds)], device=device)
        self._scale = torch.tensor([1 / unit for unit in (PLATE, COOKED, *units)], device=device)

    def __call__(self, items: Tensor) -> Tensor:
        return (items.unsqueeze(-1) & self._bits) * self._scale

    def renamed(self, items: Tensor, order: Tensor) -> Tensor:
        """Return items `[env, n]` in which kind `order[env, k]` has become kind `k`."""
        counts = self(items)[..., 2:].long().take_along_dim(order[:, None], -1)
        return (items & (PLATE + COOKED)) + (counts * self._items).sum(-1)


def _unit(kind: int) -> int:
    return 16 << 2 * kind
