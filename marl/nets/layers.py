"""Recurrent cells, attention and running statistics. Like `Linear`, each takes inputs `[member, ..., feature]`."""

import math

import torch
from torch import Tensor, nn

from marl.kernels.recurrence import recur
from marl.nets.stacking import MLP, Linear
from marl.randomness import Random
from marl.runtime.precision import in_bf16
from marl.runtime.ranks import ALONE


class RNNCell(nn.Module):
    """A GRU or LSTM cell. Its state is one tensor of `state_size` features; the first `size` are the output."""

    def __init__(self, rng: Random, n_in: int, size: int, cell: str) -> None:
        super().__init__()
        self.size = size
        self._lstm = cell == "lstm"
        self.state_size = 2 * size if self._lstm else size
        gates = (4 if self._lstm else 3) * size
        self.from_input = Linear(rng, n_in, gates)
        self.from_state = Linear(rng, size, gates)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, given an input `[member, ..., n_in]` and a state `[member, ..., state_size]`."""
        lead, members = torch.broadcast_shapes(x.shape[:-1], state.shape[:-1]), len(self.from_state.weight)
        inputs = self.from_input(x).expand(*lead, -1).reshape(members, -1, 1, 1, self.from_state.weight.shape[2])
        return self._recur(inputs, state.expand(*lead, -1).reshape(members, -1, 1, self.state_size)).view(*lead, -1)

    def unroll(self, x: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """Return the state after each step of `x[member, env, time, agent, n_in]`, zeroing it first where `is_init`."""
        keep = (~is_init).float().expand(*x.shape[:-1], 1)[..., 0]
        return self._recur(self.from_input(x), state.expand(*x[:, :, 0].shape[:-1], -1), keep)

    def read(self, x: Tensor, present: Tensor | None) -> Tensor:
        """Encode a sequence `[member, ..., symbol, n_in]` and return the final output.

        `present` is a soft mask: it weights each symbol's update of the state, from 0 (skip) to 1.
        """
        shape = len(self.from_state.weight), -1, x.shape[-2], 1
        inputs = self.from_input(x)
        present = None if present is None else present.expand(x.shape[:-1]).reshape(shape)
        states = self._recur(inputs.view(*shape, inputs.shape[-1]), None, None, present)
        return states[:, :, -1, 0, : self.size].reshape(*x.shape[:-2], self.size)

    def _recur(self, inputs: Tensor, state: Tensor | None, *masks: Tensor | None) -> Tensor:
        weight, bias = self.from_state.weight, self.from_state.bias
        # A forget-gate bias of 1 makes an untrained cell keep its state (Jozefowicz et al. 2015).
        forgets = torch.arange(bias.shape[2], device=bias.device) // self.size == 1 if self._lstm else None
        return recur(
            inputs,
            state,
            weight.bfloat16() if in_bf16() else weight,
            bias if forgets is None else bias + forgets,
            *masks,
        )


def heads_for(width: int) -> int:
    return 1 if width % 4 else 4


class TransformerLayer(nn.Module):
    """Pre-norm, with 4 heads if they divide the width and one otherwise."""

    def __init__(self, rng: Random, width: int, activation: str) -> None:
        super().__init__()
        self.heads = heads_for(width)
        self.query = Linear(rng, width, width)
        self.key_and_value = Linear(rng, width, 2 * width)
        self.merge = Linear(rng, width, width)
        self.feed_forward = MLP(rng, (width, 2 * width, width), activation)

    def forward(self, x: Tensor, tokens: Tensor, present: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """`x[member, ..., query, width]` attends to `tokens`, each weighted by `present`, which may be soft.

        `bias[member, ..., head, query, token]` is added to the scores.
        """
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for part in (self.query(_norm(x)), *self.key_and_value(_norm(tokens)).chunk(2, -1))
        )
        scores = query @ key.mT / math.sqrt(key.shape[-1])
        weights = (scores if bias is None else scores + bias).softmax(-1)
        if present is not None:
            weights = weights * present[..., None, None, :]
            weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-9)
        x = x + self.merge((weights @ value).transpose(-2, -3).flatten(-2))
        return _norm(x + self.feed_forward(_norm(x)))


def _norm(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """`weights[..., receiver, sender] @ values[..., sender, size]`. The weights may be booleans."""
    if weights.shape[-1] > 8:
        return weights.to(values.dtype) @ values
    # On a CPU, a product and a sum beat a batch of tiny matrix products.
    return (weights.unsqueeze(-1) * values.unsqueeze(-3)).sum(-2)


class RunningMoments(nn.Module):
    """The mean and variance of each feature of `[member, ..., feature]`.

    Args:
        decay: how much of the past's weight each update keeps. With 1, all data count alike.
    """

    def __init__(self, members: int, size: int, device: torch.device, decay: float = 1.0) -> None:
        super().__init__()
        self.decay = decay
        self.ranks = ALONE
        """The processes whose data count."""
        self.count = nn.Buffer(torch.zeros(members, 1, device=device))
        self.mean = nn.Buffer(torch.zeros(members, size, device=device))
        self.variance = nn.Buffer(torch.ones(members, size, device=device))

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        rows = x.flatten(1, -2)
        variance, local_mean = torch.var_mean(rows, 1, correction=0)
        (mean,) = self.ranks.mean([local_mean])
        (variance,) = self.ranks.mean([variance + (local_mean - mean).square()])
        count = rows.shape[1] * self.ranks.size
        self.count.mul_(self.decay).add_(count)
        share = count / self.count
        shift = mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        self.mean.add_(share * shift)

    def normalise(self, x: Tensor) -> Tensor:
        mean, deviation = self._against(x)
        return (x - mean) / deviation

    def denormalise(self, x: Tensor) -> Tensor:
        mean, deviation = self._against(x)
        return x * deviation + mean

    def _against(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = (len(x), *[1] * (x.ndim - 2), -1)
        return self.mean.view(shape), self.variance.clamp_min(1e-6).sqrt().view(shape)
