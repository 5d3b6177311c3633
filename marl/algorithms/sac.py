"""MASAC and ISAC: soft actor-critic (Haarnoja et al. 2018) with twin critics and a learned entropy weight.

Entropies are expectations rather than single samples, and discrete actions get their gradient by
straight-through Gumbel-softmax, so one loss serves discrete, continuous and mixed actions. TorchRL's `SACLoss`
and `DiscreteSACLoss` each take one kind of action and keep one entropy weight, which would mix the seeds.
"""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from marl.algorithms.base import Learner, Problem
from marl.algorithms.batches import agent_mean
from marl.algorithms.ddpg import ActorCritic, ActorCriticLearner
from marl.nets.distributions import CategoricalDistribution, CompositeDistribution
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.settings import Fraction, Positive
from marl.specs.spaces import Space


class MASAC(ActorCritic):
    """SAC with central critics that see every agent's action."""

    alpha: Positive = 0.1
    """The first weight of the entropy. It then moves to keep each group's entropy at its target."""
    target_entropy: Fraction = 0.2
    """For discrete actions, as a share of the largest possible; in a message, of each symbol that is sent. For
    continuous ones it is -1 per dimension."""

    schedulable = (*ActorCritic.schedulable, "target_entropy")

    def idle_keys(self, problem: Problem) -> dict[str, str]:
        idle = super().idle_keys(problem)
        if not problem.has_discrete_actions:
            idle["target_entropy"] = "discrete actions"
        return idle

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> Learner:
        return MASACLearner(self, rng, policy, num_envs)


class ISAC(MASAC):
    """SAC with critics that see only their own agent's observation and action."""

    critic = "local"
    independent = True


class MASACLearner(ActorCriticLearner):
    def __init__(self, algo: MASAC, rng: Random, policy: Policy, num_envs: int) -> None:
        first = torch.full((len(rng), 1), math.log(algo.alpha), device=rng.device)
        self.log_alphas = nn.ParameterList(first.clone() for _ in policy.actors)
        super().__init__(algo, rng, policy, num_envs, n_critics=2, alpha=self.log_alphas)

    def bonus(self, group: int, joint: CompositeDistribution) -> Tensor:
        return self.log_alphas[group].detach().exp()[:, None, None] * joint.entropy

    future_bonus = bonus

    def extra_terms(self, joints: Sequence[CompositeDistribution], actives: Sequence[Tensor]) -> dict[str, Tensor]:
        losses = [
            log_alpha * agent_mean(joint.entropy.detach() - self._target_entropy(joint), active)
            for log_alpha, joint, active in zip(self.log_alphas, joints, actives, strict=True)
        ]
        alpha = torch.cat(list(self.log_alphas), 1).detach().exp()
        return {"loss_alpha": torch.cat(losses, 1).mean(1), "alpha": alpha.mean(1)}

    def _target_entropy(self, joint: CompositeDistribution) -> Tensor | float:
        return sum(
            self.algo.target_entropy * (head.legal().sum(-1).clamp_min(1).log() * head.weights).sum(-1)
            if isinstance(head, CategoricalDistribution)
            else -_free_components(head.space)
            for head in joint.heads
        )


def _free_components(space: Space) -> int:
    """A component whose bounds are equal has no entropy. One pair of bounds may stand for all components."""
    fixed = sum(map(operator.eq, space.low, space.high))
    return space.components - fixed * (space.components if len(space.low) == 1 else 1)
