"""Let a check compare two stages of a function apart, where the second would magnify the rounding of the first."""

from collections.abc import Callable
from contextvars import ContextVar

ON_HANDOVER: ContextVar[Callable[[], None] | None] = ContextVar("on_handover", default=None)


def handover() -> None:
    """Say that a function has written its trial's named tensors. Eager code in a check goes on with the compiled ones.

    Adam's first step, for one, is as large for a gradient that is only rounding error as for any other.
    """
    if swap := ON_HANDOVER.get():
        swap()
