"""HAPPO (Kuba et al. 2022): the agents take PPO's steps one after another, in a new random order after each rollout.

    M_i    = advantage * the product of ratio_j over the agents j who have had their turn
    loss_i = -mean(min(ratio_i * M_i, clip(ratio_i) * M_i))

Every agent has its own weights, and they change only in its turn. So an agent whose turn is still to come has the ratio
1, and the product can run over all the others.

Departures: the critic is MAPPO's, with a value for each agent, and it learns during every agent's turn. The paper's
guarantee of improvement holds only if the agents share their reward.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import marl
from marl import parts


class HAPPO(marl.MAPPO):
    """PPO in which agents with their own weights improve one after another."""

    model_defaults: ClassVar[Mapping[str, Any]] = {"share_parameters": False}
    idle_keys = marl.MAPPO.idle_keys  # So a run names the keys that have no effect on it.

    def surrogate(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        log_ratio = ratio.detach().clamp_min(1e-30).log()
        of_the_others = (log_ratio.sum(-1, keepdim=True) - log_ratio).exp()
        return super().surrogate(ratio, of_the_others * advantage)

    def make_learner(self, rng: marl.Random, policy: parts.Policy, num_envs: int) -> marl.Learner:
        return HAPPOLearner(self, rng, policy, num_envs)


class HAPPOLearner(parts.PPOLearner):
    agents_take_turns = True
    draws_at_once = True

    def minibatches(self, batch: TensorDict, rng: marl.Random) -> Iterator[TensorDictBase]:
        self.keep(batch)
        turn_of_each_agent = rng.permutation(self.contract.n_agents)
        for turn in range(self.contract.n_agents):
            for minibatch in self.epochs(rng):
                yield self.for_agents(minibatch, turn_of_each_agent == turn)
