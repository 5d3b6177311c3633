"""What a metric reads when messages have nothing to do with meanings."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from marl.errors import UserError
from marl.language.arrays import as_array


class Baseline(NamedTuple):
    mean: float
    std: float


def permutation_baseline(
    metric: Callable[..., float],
    meanings: Any,
    messages: Any,
    *,
    permutations: int = 100,
    seed: int = 0,
    **options: Any,
) -> Baseline:
    """The mean and standard deviation of `metric(meanings, messages, **options)` over random pairings of rows."""
    if not isinstance(permutations, int) or permutations < 2:
        raise UserError(f"permutations must be an integer of at least 2, got {permutations!r}.")
    rows, rng = as_array(meanings, "meanings"), np.random.default_rng(seed)
    values = [metric(rng.permutation(rows), messages, **options) for _ in range(permutations)]
    defined = [value for value in values if not math.isnan(value)]
    if len(defined) < 2:
        undefined = next(value for value in values if math.isnan(value))
        return Baseline(undefined, undefined)
    return Baseline(float(np.mean(defined)), float(np.std(defined, ddof=1)))
