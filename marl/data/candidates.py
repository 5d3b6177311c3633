"""Drawing the candidates of a round.

Each way draws a set of different meanings and does not know which will be the target: the game picks that
afterwards, uniformly. So without the message no listener can beat `1 / n`. Drawing the target first would give
it away, as the most frequent candidate or the one in the middle of its neighbours.
"""

import weakref
from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from marl.data.dataset import MAX_ROWS, require_size
from marl.data.meanings import Meanings
from marl.errors import UserError
from marl.randomness import Random

BLOCK = 4_096
"""Neighbours are exact up to this many meanings. More are halved into blocks of similar ones, searched apart."""

_found: "weakref.WeakKeyDictionary[Meanings, dict[int, Tensor]]" = weakref.WeakKeyDictionary()

Distractors = Literal["random", "other_class", "hard", "batch"]


class Draw(Protocol):
    def __call__(self, rng: Random) -> Tensor:
        """`[env, n]`: different indices, in random order."""


def make_draw(meanings: Meanings, n: int, distractors: Distractors, zipf: float, device: torch.device) -> Draw:
    if distractors == "hard":
        return Neighbourhood(meanings, n, device)
    if distractors == "other_class":
        return OnePerClass(meanings, n, zipf, device)
    if distractors == "batch":
        return ManyUniform(meanings.count, n)
    return Zipf(meanings.count, n, zipf, device) if zipf else Uniform(meanings.count, n)


class Uniform:
    def __init__(self, count: int, n: int) -> None:
        self._count, self._n = count, n

    def __call__(self, rng: Random) -> Tensor:
        return rng.distinct(self._count, self._n)


class ManyUniform(Uniform):
    """The same distribution as `Uniform`, by sorting, so that it takes a few operations however large `n` is."""

    def __call__(self, rng: Random) -> Tensor:
        if self._count <= 16 * self._n:
            return rng.permutation(self._count)[:, : self._n]
        # Draw with replacement and drop the repeats. The chance that fewer than `n` remain is below 2**-200.
        drawn = rng.integers(self._count, 2 * self._n + 64)
        ordered, places = drawn.sort(stable=True)
        repeated = torch.nn.functional.pad((ordered[:, 1:] == ordered[:, :-1]).long(), (1, 0))
        return drawn.gather(1, torch.zeros_like(drawn).scatter(1, places, repeated).argsort(stable=True)[:, : self._n])


class Zipf:
    """Index `i` is the target about in proportion to `(i + 1) ** -exponent`, but at most once in `n` rounds."""

    def __init__(self, count: int, n: int, exponent: float, device: torch.device) -> None:
        if count > MAX_ROWS:
            raise UserError(f"task.zipf works on at most {MAX_ROWS:,} things, got {count:,}. Use fewer.")
        law = torch.arange(1, count + 1, dtype=torch.float64) ** -exponent
        # The chance of being in a round. The first few may be in every round, and the others share the places left.
        scales = (n - torch.arange(n)) / law.flip(0).cumsum(0).flip(0)[:n]
        included = (law * scales.max()).clamp(max=0.999)
        # Drawing one by one with these weights gives about those chances (Rosén's approximation).
        weights = law if n == 1 else -torch.log1p(-included)
        # Whole numbers keep the draws exact, and the same on every device.
        self._weights = (weights / weights.sum() * 2**40).ceil().long().to(device)
        self._ends = self._weights.cumsum(0)
        self._n = n

    def __call__(self, rng: Random) -> Tensor:
        picks = self._ends.new_zeros(len(rng), 0)
        for _ in range(self._n):
            # A point on the line of weights with the earlier picks cut out, moved back to the whole line.
            earlier = picks.sort(dim=-1, stable=True).values
            gaps = self._weights[earlier]
            point = rng.integers(self._ends[-1] - gaps.sum(-1, keepdim=True), 1)
            point = point + (gaps * (point >= self._ends[earlier] - gaps.cumsum(-1))).sum(-1, keepdim=True)
            picks = torch.cat([picks, torch.searchsorted(self._ends, point, right=True)], -1)
        return picks.gather(1, rng.permutation(self._n))


class OnePerClass:
    """Different classes, then an example of each."""

    def __init__(self, meanings: Meanings, n: int, zipf: float, device: torch.device) -> None:
        if meanings.labels is None:
            raise UserError(
                "task.distractors=other_class needs labels, and these things have none. Use random or hard."
            )
        _, classes, sizes = meanings.labels.unique(return_inverse=True, return_counts=True)
        if len(sizes) < n:
            raise UserError(
                f"With task.distractors=other_class each of the {n} candidates is of its own class, but there are "
                f"only {len(sizes)} classes. Lower task.n_candidates."
            )
        members = classes.argsort(stable=True)
        starts = sizes.cumsum(0) - sizes
        places = members.argsort() - starts[classes]
        self._classes, self._places, self._members = classes.to(device), places.to(device), members.to(device)
        self._starts, self._sizes = starts.to(device), sizes.to(device)
        self._n = n
        self._draw: Draw = Zipf(len(sizes), n, zipf, device) if zipf else Uniform(len(sizes), n)

    def __call__(self, rng: Random) -> Tensor:
        classes = self._draw(rng)
        return self._members[self._starts[classes] + rng.integers(self._sizes[classes], self._n)]

    def classmate(self, index: Tensor, rng: Random) -> Tensor:
        """`[env]`: another example of each one's class, or itself if it is the only one."""
        classes = self._classes[index]
        sizes = self._sizes[classes]
        place = (self._places[index] + 1 + rng.integers((sizes - 1).clamp_min(1))) % sizes
        return self._members[self._starts[classes] + place]


class Neighbourhood:
    """A meaning, and `n - 1` of its `2 * (n - 1)` nearest neighbours."""

    def __init__(self, meanings: Meanings, n: int, device: torch.device) -> None:
        require_size("For task.distractors=hard, the data", meanings.count, meanings.n_features, "Use fewer things.")
        self._neighbours = nearest(meanings, min(2 * (n - 1), meanings.count - 1), device)
        self._n = n

    def __call__(self, rng: Random) -> Tensor:
        count, k = self._neighbours.shape
        centre = rng.integers(count, 1)
        others = self._neighbours[centre, rng.distinct(k, self._n - 1)].long()
        return torch.cat([centre, others], -1).gather(1, rng.permutation(self._n))


def nearest(meanings: Meanings, k: int, device: torch.device) -> Tensor:
    """Return the `k` other meanings nearest to each, `[meaning, k]`, by Euclidean distance between features."""
    found = _found.setdefault(meanings, {})
    if k not in found:
        neighbours = torch.empty(meanings.count, k, dtype=torch.int32)
        for block in _blocks(meanings, torch.arange(meanings.count), device):
            neighbours[block] = block[_search(_features(meanings, block, device), k)].int()
        found[k] = neighbours.to(device)
    return found[k]


def _features(meanings: Meanings, index: Tensor, device: torch.device) -> Tensor:
    # On the CPU, so that every device plays the same rounds.
    return meanings.features(index.to(device)).cpu()


def _search(features: Tensor, k: int) -> Tensor:
    n = len(features)
    # One-hot features tie all the time. A little noise, different along each row, keeps low indices from winning.
    noise = Random.from_seeds([0]).fork("ties").uniform(2 * n - 1, low=1.0, high=1.001)[0].unfold(0, n, 1)
    distances = torch.cdist(features, features).mul_(noise).fill_diagonal_(torch.inf)
    return distances.topk(k, largest=False).indices.sort().values


def _blocks(meanings: Meanings, index: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Halves `index` at the median of its direction of most variance, until the parts are small."""
    if len(index) <= BLOCK:
        yield index
        return
    rng = Random.from_seeds([0]).fork("blocks")
    sample = _features(meanings, index[rng.integers(len(index), 512)[0]], device)
    sample, direction = sample - sample.mean(0), rng.normal(meanings.n_features)[0]
    for _ in range(8):
        direction = torch.nn.functional.normalize(sample.T @ (sample @ direction), dim=0)
    position = torch.cat([_features(meanings, chunk, device) @ direction for chunk in index.split(BLOCK)])
    for half in index[position.argsort(stable=True)].chunk(2):
        yield from _blocks(meanings, half, device)
