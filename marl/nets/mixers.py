"""From the agents' values `[..., agent]` to the team's `[..., 1]`."""

from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl.nets.critics import team_encoder
from marl.nets.policy import Policy
from marl.nets.stacking import MLP
from marl.randomness import Random

PACE = 0.05
"""Scales what the hypernetworks add to the weights of a plain sum."""


class SumMixer(nn.Module):
    """VDN's."""

    def forward(self, batch: TensorDictBase, values: Tensor, at_next: bool = False) -> Tensor:
        return values.sum(-1, keepdim=True)


class MonotonicMixer(SumMixer):
    """QMIX's mixer: two layers with non-negative weights, which hypernetworks make from the global state.

    Unlike the paper's, it starts close to a sum and leaves that slowly. A mixer that outruns the agents gives no weight
    to the states in which their first guess is wrong. They then get no gradient there, and never learn to signal.
    """

    def __init__(self, rng: Random, policy: Policy, size: int = 32) -> None:
        super().__init__()
        contract, model = policy.contract, policy.critic_model
        self.encoder, self.size = team_encoder(rng.fork("mixer"), contract, model, "mixer"), size

        def hypernetwork(*sizes: int) -> MLP:
            return MLP(self.encoder.rng, (self.encoder.n_out, *sizes), model.activation, last_gain=0.3)

        self.build(hypernetwork, model.critic_sizes, contract.n_agents)

    def build(self, hypernetwork: Callable[..., MLP], hidden: Sequence[int], n_agents: int) -> None:
        self.first_weights = hypernetwork(*hidden, n_agents * self.size)
        self.first_bias = hypernetwork(self.size)
        self.second_weights = hypernetwork(*hidden, self.size)
        self.state_value = hypernetwork(self.size, 1)

    def forward(self, batch: TensorDictBase, values: Tensor, at_next: bool = False) -> Tensor:
        """Mix the agents' values at each step of a batch or, with `at_next`, at the step after it, into `[..., 1]`."""
        if batch.ndim == 2:
            return self(batch.unsqueeze(0), values.unsqueeze(0), at_next).squeeze(0)
        state = self.encoder.encode_next(batch) if at_next else self.encoder(batch)
        return self.mix(values, self.weights(state.squeeze(-2)))

    def weights(self, state: Tensor) -> Tensor:
        first, bias = 1 + PACE * self.first_weights(state), PACE * self.first_bias(state)
        second = (1 + PACE * self.second_weights(state)) / self.size
        return torch.cat([first, bias, second, PACE * self.state_value(state)], -1)

    @staticmethod
    def mix(values: Tensor, weights: Tensor) -> Tensor:
        rows = weights[..., :-1].unflatten(-1, (values.shape[-1] + 2, -1))
        first, bias, second = rows[..., :-2, :].abs(), rows[..., -2, :], rows[..., -1, :].abs()
        hidden = torch.nn.functional.elu((values.unsqueeze(-1) * first).sum(-2) + bias)
        return (hidden * second).sum(-1, keepdim=True) + weights[..., -1:]


class SharedMixer(MonotonicMixer):
    """One hypernetwork gives all weights and biases, at full pace, as in runs whose config has no `hypernetworks`."""

    def build(self, hypernetwork: Callable[..., MLP], hidden: Sequence[int], n_agents: int) -> None:
        self.hypernetwork = hypernetwork(*hidden, (n_agents + 2) * self.size + 1)

    def weights(self, state: Tensor) -> Tensor:
        return self.hypernetwork(state)
