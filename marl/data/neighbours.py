"""Each meaning's nearest neighbours, for hard distractors."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from marl.data.meanings import Meanings
from marl.randomness import Random

BLOCK = 4_096
"""The search is exact up to this many meanings. More are halved into blocks of similar ones, searched apart."""

_found: "weakref.WeakKeyDictionary[Meanings, dict[int, Tensor]]" = weakref.WeakKeyDictionary()


def nearest(meanings: Meanings, k: int, device: torch.device) -> Tensor:
    """`[meaning, k]`, by Euclidean distance between features. A meaning is not its own neighbour."""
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
