"""IQL (Tan 1993), VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018), with double Q-learning.

The stacked networks are run here, and TorchRL's `DQNLoss` and `QMixerLoss` get their outputs: those losses
would run a recurrent target network across the ends of episodes.

An action with several components has values for each (Tavakoli et al. 2018), and an agent's value is their
mean. In VDN and QMIX an agent whose turn it is not has the value 0.
All three credit an action with the real rewards up to the agent's next turn.
"""

import functools
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import DQNLoss, LossModule, QMixerLoss

from marl.algorithms.base import NEEDS_TARGETS, Learner, Problem, require_team_rewards
from marl.algorithms.batches import agent_mean, of_learners
from marl.algorithms.off_policy import OffPolicy, OffPolicyLearner, target_of, until_next_turn
from marl.nets.critics import Critic
from marl.nets.distributions import CategoricalDistribution
from marl.nets.mixers import MonotonicMixer, SharedMixer, SumMixer
from marl.nets.models import Width
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.settings import Count, Fraction, in_effect
from marl.specs.contract import Contract
from marl.specs.spaces import dotted


class IQL(OffPolicy):
    """Each agent learns its own action values from its own reward."""

    exploration: Fraction = 0.05
    """The chance of a random action, once it has fallen from 1 over `exploration_frames`."""
    exploration_frames: Count = 50_000

    style = "values"
    independent: ClassVar[bool] = True
    schedulable = (*OffPolicy.schedulable, "exploration")

    def idle_keys(self, problem: Problem) -> dict[str, str]:
        idle = super().idle_keys(problem)
        if not in_effect(1 - self.exploration):
            idle["exploration_frames"] = "algo.exploration below 1"
        return idle

    def refusal(self, contract: Contract) -> str | None:
        if self.critic_lr and not contract.waits:
            return "it has a critic only where agents wait for their turn. Leave algo.critic_lr out."
        continuous = [dotted(action.space.key) for _, action in contract.actions() if not action.space.discrete]
        if not continuous:
            return super().refusal(contract)
        return (
            f"it takes the best of a finite set of actions, and {continuous[0]} is continuous. Use mappo, maddpg "
            "or masac, or give the task discrete actions."
        )

    def explore(self, policy: Policy, frames: int) -> None:
        policy.exploration = 1 - (1 - self.exploration) * min(1, frames / self.exploration_frames)

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> Learner:
        loss = IQLLoss(self, rng, policy)
        networks = {
            "target_actor": loss.target_actors,
            "critic": loss.waiting,
            "target_critic": loss.target_waiting,
        }
        encoders = [encoder for critic in loss.waiting for encoder in critic.encoders]
        return OffPolicyLearner(self, policy, loss, num_envs, networks, encoders, across_turns=True)


class VDN(IQL):
    """The team's value is the sum of the agents' values. They must share their reward."""

    unequal_rewards: bool = False
    """Whether to train although the agents' rewards differ. All of them then maximise the mean."""

    unused: ClassVar[tuple[str, ...]] = ("critic_lr",)
    independent = False

    def idle_keys(self, problem: Problem) -> dict[str, str]:
        idle = super().idle_keys(problem)
        if problem.one_round:  # The speaker is credited with the round's real reward.
            idle["tau"] = NEEDS_TARGETS
        return idle

    def make_mixer(self, rng: Random, policy: Policy) -> SumMixer:
        return SumMixer()

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> Learner:
        loss = MixerLoss(self, policy, self.make_mixer(rng.fork("mixer"), policy))
        networks = {
            "target_actor": loss.target_actors,
            "mixer": loss.mixer,
            "target_mixer": loss.target_mixer,
        }
        return _TeamLearner(self, policy, loss, num_envs, networks, loss.mixer.encoders, across_turns=True)


class QMIX(VDN):
    """The team's value rises with each agent's, in a way that depends on the state."""

    mixer_size: Width = 32
    hypernetworks: Literal["separate", "shared"] = "separate"
    """Whether each of the mixer's weight matrices and biases has its own, as in the paper."""

    unused = ()
    schedulable = VDN.schedulable  # So not mixer_size.
    idle_keys = VDN.idle_keys

    def make_mixer(self, rng: Random, policy: Policy) -> SumMixer:
        kind = MonotonicMixer if self.hypernetworks == "separate" else SharedMixer
        return kind(rng, policy.contract, policy.critic_model, self.mixer_size)


class _TeamLearner(OffPolicyLearner):
    def check(self, batch: TensorDict) -> None:
        super().check(batch)
        require_team_rewards(self.algo, self.contract, batch)


def _best(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True)


class _ValueLoss(LossModule):
    """Lays the action components of all agents side by side, as the columns that TorchRL takes for agents."""

    def __init__(self, algo: IQL, policy: Policy) -> None:
        super().__init__()
        self.algo, self.policy = algo, policy
        self.target_actors: Any = target_of(policy.module)
        contract, device = policy.contract, next(policy.parameters()).device
        self._width = max(action.space.n for _, action in contract.actions())
        owners, first = [], 0
        for actor in policy.actors:
            owners += [first + i for i in range(actor.group.n_agents) for _ in range(actor.noise_size)]
            first += actor.group.n_agents
        self.owner = torch.tensor(owners, device=device)
        self.to_agents = torch.eye(contract.n_agents, device=device)[self.owner]

    def columns(self, minibatch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Action values `[..., column, value]`, the actions taken, each column's share in its agent's value (0 if
        the agent waits), and the next step's values `[..., agent]`."""
        values, actions, shares, futures = [], [], [], []
        for actor, target in zip(self.policy.actors, self.target_actors, strict=True):
            name = actor.group.name
            heads = [head.given(minibatch[head.space.key]) for head in actor(minibatch).heads]
            padded = [nn.functional.pad(head.scores, (0, self._width - head.space.n)) for head in heads]
            values.append(torch.cat(padded, -2).flatten(3, 4))
            actions.append(torch.cat([h.space.to_index(minibatch[h.space.key]) for h in heads], -1).flatten(3))
            shares.append((_shares(heads) * minibatch[name, "active"].unsqueeze(-1)).flatten(3))
            with torch.no_grad():
                best = actor.next_distribution(minibatch).mode()
                judges = [head.given(best[head.space.key]) for head in target.next_distribution(minibatch).heads]
                chosen = [h.scores.gather(-1, h.space.to_index(best[h.space.key]).unsqueeze(-1)) for h in judges]
                future = (torch.cat(chosen, -2).squeeze(-1) * _shares(judges)).sum(-1)
                futures.append(torch.where(minibatch["next", name, "active"], future, 0))
        return torch.cat(values, 3), torch.cat(actions, 3), torch.cat(shares, 3), torch.cat(futures, 3)


def _shares(heads: list[CategoricalDistribution]) -> Tensor:
    weights = torch.cat([head.weights for head in heads], -1)
    return weights / weights.sum(-1, keepdim=True)


class IQLLoss(_ValueLoss):
    """Where agents wait for their turn, a critic values the waiting, for which there is no action value."""

    def __init__(self, algo: IQL, rng: Random, policy: Policy) -> None:
        super().__init__(algo, policy)
        contract = policy.contract
        self.waiting: Any = nn.ModuleList(
            Critic(rng.fork("waiting"), policy, "local", with_actions=False) for _ in range(contract.waits)
        )
        self.target_waiting = target_of(self.waiting)
        network = TensorDictModule(_best, in_keys=["action_value"], out_keys=["chosen_action_value"])
        self.dqn = DQNLoss(network, action_space="categorical", delay_value=False, reduction="none")
        self.dqn.make_value_estimator(gamma=algo.gamma, device=self.owner.device)

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        contract, gamma = self.policy.contract, self.algo.gamma
        values, actions, shares, future = self.columns(minibatch)
        active, reward = contract.team(minibatch, "active"), contract.team(minibatch["next"], "reward")
        terminated, acts_next = contract.terminated(minibatch), contract.team(minibatch["next"], "active")
        for critic in self.target_waiting:
            future = torch.where(acts_next, future, critic(critic.encode_next(minibatch)))
        future = until_next_turn(contract, minibatch, reward, future.masked_fill(terminated, 0), gamma)
        after = {"action_value": future, "reward": reward, "done": terminated, "terminated": terminated}
        after = {name: x[..., self.owner, None] for name, x in after.items()}
        errors = self.dqn(TensorDict({"action_value": values, "action": actions, "next": after}, minibatch.batch_size))
        out = {"loss_q": agent_mean(errors["loss"], shares > 0).mean(1)}
        for critic in self.waiting:
            error = (critic(critic.encode(minibatch)) - (reward + gamma * future)).square()
            out["loss_waiting"] = agent_mean(error, of_learners(~active, minibatch, contract)).mean(1)
        return TensorDict(out, batch_size=minibatch.shape[:1])


class _SeedwiseMixerLoss(QMixerLoss):
    def _reduce_loss(self, loss: Tensor, *_: Any, **__: Any) -> Tensor:
        return loss.flatten(1).mean(1)


class MixerLoss(_ValueLoss):
    def __init__(self, algo: VDN, policy: Policy, mixer: SumMixer) -> None:
        super().__init__(algo, policy)
        self.mixer, self.target_mixer = mixer, target_of(mixer)
        # The next step's team value arrives already mixed, in one column, with no weights.
        self.qmixer = _SeedwiseMixerLoss(
            TensorDictModule(_best, in_keys=["action_value"], out_keys=["local_value"]),
            TensorDictModule(
                functools.partial(_mix, self.to_agents, mixer.mix),
                in_keys=["local_value", "shares", "weights"],
                out_keys=["chosen_action_value"],
            ),
            action_space="categorical",
            delay_value=False,
        )
        self.qmixer.set_keys(action_value="action_value", action="action", local_value="local_value")
        self.qmixer.make_value_estimator(gamma=algo.gamma, device=self.owner.device)

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        contract, after = self.policy.contract, minibatch["next"]
        values, actions, shares, future = self.columns(minibatch)
        active, reward = contract.team(minibatch, "active"), contract.team(after, "reward").mean(-1, keepdim=True)
        future = self.mixer.mix(future, self.target_mixer(minibatch, at_next=True)).masked_fill(after["terminated"], 0)
        if contract.waits:
            by_agent = until_next_turn(contract, minibatch, reward, future.expand_as(active), self.algo.gamma)
            acting = active.sum(-1, keepdim=True)
            future = torch.where(acting > 0, (by_agent * active).sum(-1, keepdim=True) / acting, future)
        data = {
            "action_value": values,
            "action": actions,
            "shares": shares,
            "weights": self.mixer(minibatch),
            ("next", "action_value"): future.unsqueeze(-1),
            ("next", "reward"): reward,
            ("next", "done"): after["done"],
            ("next", "terminated"): after["terminated"],
        }
        loss = self.qmixer(TensorDict(data, minibatch.batch_size))["loss"]
        return TensorDict({"loss_q": loss}, batch_size=minibatch.shape[:1])


def _mix(to_agents: Tensor, mix: Any, local: Tensor, shares: Tensor | None, weights: Tensor | None) -> Tensor:
    local = local.squeeze(-1)
    return local if shares is None else mix((local * shares) @ to_agents, weights)
