"""Meanings: the numbered things that a referential game is about."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Meanings(Protocol):
    count: int
    n_features: int

    def features(self, index: Tensor) -> Tensor:
        """`[...]` to `[..., n_features]`."""

    def name(self, index: int) -> str: ...


class AttributeGrid:
    """Every combination of attribute values, one-hot. Computed from the index, so size costs no memory."""

    def __init__(self, n_attributes: int, n_values: int, device: torch.device) -> None:
        self.count = n_values**n_attributes
        self.n_features = n_attributes * n_values
        self._n_values = n_values
        self._place = n_values ** torch.arange(n_attributes - 1, -1, -1, device=device)
        self._one_hot = torch.eye(n_values, device=device)

    def attributes(self, index: Tensor) -> Tensor:
        return index.unsqueeze(-1) // self._place % self._n_values

    def features(self, index: Tensor) -> Tensor:
        return torch.embedding(self._one_hot, self.attributes(index)).flatten(-2)

    def name(self, index: int) -> str:
        return str(tuple(self.attributes(self._place.new_tensor(index)).tolist()))


class FeatureTable:
    """One meaning per row of `rows`."""

    def __init__(self, rows: Tensor, names: Sequence[str]) -> None:
        self.count, self.n_features = rows.shape
        self._rows = rows
        self._names = names

    def features(self, index: Tensor) -> Tensor:
        return torch.embedding(self._rows, index)

    def name(self, index: int) -> str:
        return self._names[index]
