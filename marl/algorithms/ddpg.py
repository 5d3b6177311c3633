"""MADDPG (Lowe et al. 2017) and independent DDPG.

Discrete actions get their gradient by straight-through Gumbel-softmax; the env only ever gets integers.
TorchRL's `DDPGLoss` is not used because it gives a discrete actor no gradient.

Departures from the paper: the agents' central critics share their hidden layers; actors and critics take
their step together; there is an optional entropy bonus.
"""

from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from marl.algorithms.base import Learner, agent_mean, at, spread, turns_of
from marl.algorithms.off_policy import OffPolicy, OffPolicyLearner, minibatch_noise, target_of
from marl.nets.critics import CentralCritic, Critic, LocalCritics, action_features
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.settings import Fraction, NonNegative, Positive


class MADDPG(OffPolicy):
    """DDPG with a central critic that sees every agent's action."""

    exploration: Fraction = 0.1
    """While collecting: the chance of a random discrete action, and the deviation of continuous noise."""
    temperature: Positive = 1.0
    """Of the Gumbel-softmax."""
    entropy: NonNegative = 0.0
    """The weight of an entropy bonus on discrete actions."""
    output_penalty: NonNegative = 1e-3
    """On the actors' squared outputs. It keeps softmax and tanh from saturating."""

    style = "deterministic"
    critic: ClassVar[type[CentralCritic | LocalCritics]] = CentralCritic

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> Learner:
        critic = self.critic(rng.fork("critic"), policy.contract, policy.model, with_actions=True)
        loss = MADDPGLoss(self, policy, critic)
        learner = OffPolicyLearner(
            self,
            policy,
            num_envs,
            critic=critic,
            target_actor=loss.target_actors,
            target_critic=loss.target_critic,
        )
        learner.loss, learner.offline_encoders = loss, critic.encoders
        policy.exploration = self.exploration
        return learner


class IDDPG(MADDPG):
    """DDPG with critics that see only their own agent's observation and action."""

    critic = LocalCritics


class MADDPGLoss(LossModule):
    """From a minibatch `[stack, sequence, time]` to each seed's losses."""

    def __init__(self, algo: MADDPG, policy: Policy, critic: Critic) -> None:
        super().__init__()
        self.algo = algo
        self.policy = policy
        self.critic = critic
        self.target_actors: nn.ModuleList = target_of(policy.module)
        self.target_critic = target_of(critic)

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        groups, rng = self.policy.contract.groups, minibatch_noise(minibatch)
        taken = {
            group.name: action_features(group, minibatch, minibatch[group.name, "active"]) for group in groups
        }
        perceived = self.critic.perceive(minibatch)
        value = self.critic(perceived, taken)
        out = {
            "loss_critic": (value - self.target(minibatch, rng)).square().flatten(1).mean(1),
            "q": value.detach().flatten(1).mean(1),
        }
        out["loss_policy"], out["entropy"] = self._actor_loss(minibatch, perceived, taken, rng)
        return TensorDict(out, batch_size=minibatch.shape[:1])

    @torch.no_grad()
    def target(self, minibatch: TensorDictBase, rng: Random) -> Tensor:
        """r + gamma Q'(s', mu'(o')). A time limit is no ending, so it still looks ahead."""
        contract, following = self.policy.contract, {}
        for actor in self.target_actors:
            name, steps = actor.group.name, turns_of(self.policy, actor.group, shift=1)
            own = at(minibatch.select(name, "is_init", ("next", name)), steps)
            action = actor.following(own).relaxed(rng, self.algo.temperature)
            following[name] = spread(
                action * own["next", name, "active"].unsqueeze(-1), steps, minibatch.shape[2]
            )
        future = self.target_critic(self.target_critic.perceive_next(minibatch), following)
        future = future.masked_fill(contract.terminated(minibatch), 0)
        return contract.team(minibatch["next"], "reward") + self.algo.gamma * future

    def _actor_loss(
        self, minibatch: TensorDictBase, perceived: list[Tensor], taken: dict[str, Tensor], rng: Random
    ) -> tuple[Tensor, Tensor]:
        """Each agent climbs its own Q in its own action, the others' being as they were played."""
        algo, losses, entropies = self.algo, [], []
        self.critic.requires_grad_(False)
        try:
            for actor in self.policy.actors:
                group, steps = actor.group, turns_of(self.policy, actor.group)
                own = at(minibatch.select(group.name, "is_init"), steps)
                joint = actor(own)
                value = self.critic.deviation(
                    [x.detach()[:, :, steps] for x in perceived],
                    {name: x[:, :, steps] for name, x in taken.items()},
                    group,
                    joint.relaxed(rng, algo.temperature),
                )
                entropy, active = joint.entropy(), own[group.name, "active"]
                loss = -value - algo.entropy * entropy + algo.output_penalty * joint.size_penalty()
                losses.append(agent_mean(loss, active))
                entropies.append(agent_mean(entropy.detach(), active))
        finally:
            self.critic.requires_grad_(True)
        return torch.cat(losses, 1).mean(1), torch.cat(entropies, 1).mean(1)
