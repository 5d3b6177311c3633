"""Stacked parameters: many independent copies of a network in one set of tensors.

Every parameter and saved buffer has a leading `member` dimension: the seeds of a stack, each followed by
its unshared agents. A layer maps `[member, ..., n_in]` to `[member, ..., n_out]` and never mixes members.
Layers take a `Random` with one row per member, so a member starts the same in any stack. With one member, a layer is
an ordinary one, for any leading dimensions.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from marl.precision import in_bf16
from marl.randomness import Random

PER_SEED = "per_seed"
"""In a state, the key of a list with an entry of any kind for each seed."""
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "silu": nn.functional.silu,
}


def fold(x: Tensor, copies: int, feature_dims: int = 1) -> Tensor:
    """`[stack, ..., agent, *features]` to `[member, ..., 1, *features]` if each agent has its own copy."""
    if copies == 1:
        return x
    agent = x.ndim - feature_dims - 1
    return x.unsqueeze(agent + 1).movedim(agent, 1).flatten(0, 1)


def unfold(x: Tensor, copies: int) -> Tensor:
    """The inverse of `fold`, for one feature dimension."""
    return x if copies == 1 else x.squeeze(-2).unflatten(0, (-1, copies)).movedim(1, -2)


def per_seed(value: Tensor | float, like: Tensor) -> Tensor | float:
    """A number, or one for each seed, such that it broadcasts against `like[stack, ...]`."""
    return value.view(-1, *[1] * (like.ndim - 1)) if isinstance(value, Tensor) else value


def split_state(state: Any, index: int, stack: int) -> Any:
    """One seed's share of a nested state. Scalars, such as a step count, belong to all seeds."""
    if isinstance(state, Mapping) and PER_SEED in state:
        return {PER_SEED: tree_map(lambda x: split_state(x, 0, 1), state[PER_SEED][index : index + 1])}
    if isinstance(state, Mapping):
        return {key: split_state(value, index, stack) for key, value in state.items()}
    if isinstance(state, Tensor):
        # A copy, or torch.save would write the storage of the whole stack.
        return (state.tensor_split(stack)[index] if state.ndim and stack > 1 else state).to("cpu", copy=True)
    return state


def join_states(states: Sequence[Any]) -> Any:
    """The inverse of `split_state`."""
    first = states[0]
    if isinstance(first, Mapping) and PER_SEED in first:
        return {PER_SEED: [own for state in states for own in state[PER_SEED]]}
    if len(states) > 1 and isinstance(first, Mapping):
        return {key: join_states([state[key] for state in states]) for key in first}
    return torch.cat(list(states)) if isinstance(first, Tensor) and first.ndim else first


class Linear(nn.Module):
    """`x @ weight + bias`. `exact` keeps it in fp32 in a bf16 run, as values and logits need more than 8 bits."""

    def __init__(self, rng: Random, n_in: int, n_out: int, gain: float = 1.0, exact: bool = False) -> None:
        super().__init__()
        self.exact = exact
        bound = gain * math.sqrt(3 / n_in)
        self.weight = nn.Parameter(rng.uniform(n_in, n_out, low=-bound, high=bound))
        self.bias = nn.Parameter(torch.zeros(len(rng), 1, n_out, device=rng.device))

    def forward(self, x: Tensor) -> Tensor:
        return self.rows(x.reshape(len(self.weight), -1, x.shape[-1])).view(*x.shape[:-1], -1)

    def rows(self, x: Tensor) -> Tensor:
        """`[member, row, n_in]` to `[member, row, n_out]`."""
        return affine(x, self.weight, self.bias, self.exact)


def affine(x: Tensor, weight: Tensor, bias: Tensor, exact: bool = False) -> Tensor:
    """`x @ weight + bias` for each member, in the run's precision unless `exact`."""
    if in_bf16() and not exact:
        return torch.bmm(x.bfloat16(), weight.bfloat16()) + bias
    return torch.baddbmm(bias, x, weight)


class MLP(nn.Module):
    """Linear layers of the given `sizes`, input first, with an activation after all but the last."""

    def __init__(self, rng: Random, sizes: Sequence[int], activation: str, last_gain: float = 1.0) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(Linear(rng, *pair) for pair in itertools.pairwise(sizes[:-1]))
        self.last = Linear(rng, sizes[-2], sizes[-1], last_gain, exact=True)
        self.activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(len(self.last.weight), -1, x.shape[-1])
        for layer in self.hidden:
            rows = self.activation(affine(rows, layer.weight, layer.bias))  # type: ignore[arg-type]
        return self.last.rows(rows).view(*x.shape[:-1], -1)
