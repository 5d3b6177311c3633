"""QPLEX (Wang et al. 2021): a team value that can take any shape in which the agents' best actions are the team's best.

    Q_i  = w_i(s) * q_i(o_i, a_i) + b_i(s)                    with w_i > 0
    A_i  = w_i(s) * (q_i(o_i, a_i) - max q_i(o_i, .))         never above 0
    Q    = sum_i Q_i + sum_i (lambda_i(s, a) - 1) * A_i       with lambda_i > 0
    loss = mean(critic_loss(Q, r + gamma * Q'(s', argmax q)))

As in the authors' code, A_i passes no gradient to q_i in the second sum, and the target is that of double Q-learning.

Departures: lambda_i is the exponential of an output of one network of the state and the joint action, where the paper
sums attention heads. Like our QMIX, the mixer starts close to VDN's sum.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import marl
from marl import parts

PACE = 0.1
"""Scales what the state adds to the weights and biases of a plain sum."""


class QPLEX(parts.QLearning, parts.OffPolicy):
    """The team's value is a sum of the agents' advantages, weighted by the state and the joint action."""

    unequal_rewards: bool = False
    """Whether to train although the agents' rewards differ. All of them then maximise the mean."""

    schedulable = (*parts.OffPolicy.schedulable, "exploration")
    idle_keys = parts.QLearning.idle_keys  # So a run names the keys that have no effect on it.

    def make_learner(self, rng: marl.Random, policy: parts.Policy, num_envs: int) -> marl.Learner:
        mixer = DuplexMixer(rng, policy)
        networks = {"mixer": mixer, "target_mixer": parts.target_of(mixer), "target_actor": parts.target_of(policy)}
        return QPLEXLearner(self, policy, num_envs, networks)


class DuplexMixer(nn.Module):
    """Gives the team's value `[..., 1]` of a joint action, from the agents' action values."""

    def __init__(self, rng: marl.Random, policy: parts.Policy) -> None:
        super().__init__()
        self.weight = parts.Critic(rng, policy, number=0)
        self.bias = parts.Critic(rng, policy, number=1)
        self.importance = parts.Critic(rng, policy, with_actions=True, number=2)

    def forward(self, batch: TensorDictBase, q: parts.QValues, actions: Any, at_next: bool = False) -> Tensor:
        weight = (1 + PACE * self.weight(batch, at_next=at_next)).abs()
        bias = PACE * self.bias(batch, at_next=at_next)
        importance = self.importance(batch, actions, at_next).clamp_max(10).exp()
        chosen = q.of(actions)
        advantage = (weight * (chosen - q.best())).detach()
        return (weight * chosen + bias + (importance - 1) * advantage).sum(-1, keepdim=True)


class QPLEXLearner(parts.OffPolicyLearner):
    def check(self, batch: TensorDict) -> None:
        super().check(batch)
        parts.require_team_rewards(self, batch)

    def losses(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        policy, networks = self.policy, self.networks
        with torch.no_grad():
            greedy = parts.QValues(policy, minibatch, at_next=True).greedy()
            judged = parts.QValues(networks["target_actor"], minibatch, at_next=True)
            next_value = networks["target_mixer"](minibatch, judged, greedy, at_next=True)
            target = parts.lambda_returns(policy, minibatch, next_value, self.algo.gamma, td_lambda=0, team=True)
        q = networks["mixer"](minibatch, parts.QValues(policy, minibatch), minibatch)
        return {"loss_q": self.algo.critic_loss(q, target).mean(), "q": q.detach().mean()}
