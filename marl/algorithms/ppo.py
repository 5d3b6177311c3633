"""MAPPO (Yu et al. 2022) and IPPO (de Witt et al. 2020): PPO (Schulman et al. 2017) for groups of agents.

    ratio = pi(a | o) / pi_old(a | o)
    loss  = -mean(surrogate(ratio, advantage)) - entropy * mean(H[pi]) + mean(value_loss(V, target))

Departures from the MAPPO paper: the central critic is one network with an output per agent, so it serves
unlike groups and unshared rewards; the value loss is a plain squared error.
"""

from collections.abc import Iterator
from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.objectives import LossModule

from marl.algorithms.base import Learner, PolicyGradient, Problem
from marl.algorithms.batches import agent_mean, at, for_each_seed, of_learners, spread, take, turns_of
from marl.errors import UserError
from marl.nets.critics import Critic, View
from marl.nets.layers import RunningMoments
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.settings import Fraction, Steps, in_effect


class MAPPO(PolicyGradient):
    """PPO with a central critic."""

    epochs: Steps = 4
    minibatches: Steps = 4
    clip: Fraction = 0.2
    gae_lambda: Fraction = 0.9
    normalise_values: bool = True
    """Whether the critic predicts returns standardised by running statistics."""

    critic: ClassVar[View] = "central"
    schedulable = (*PolicyGradient.schedulable, "clip", "gae_lambda")

    def idle_keys(self, problem: Problem) -> dict[str, str]:
        idle = super().idle_keys(problem)
        if self.epochs * self.minibatches == 1:
            idle["clip"] = "more than one gradient step on a rollout"
        if problem.one_step or self.steps == 1 or not in_effect(self.gamma):
            idle["gae_lambda"] = "a discount above 0, and episodes and rollouts of more than one step"
        return idle

    def surrogate(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        """The clipped objective of each action, which the actors maximise."""
        return torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)

    def value_loss(self, value: Tensor, target: Tensor) -> Tensor:
        """The error of each value, which the critic minimises."""
        return (value - target).square()

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> Learner:
        return PPOLearner(self, rng, policy, num_envs)

    def workload(self, num_envs: int) -> tuple[int, int]:
        return self.epochs * self.minibatches, num_envs * self.steps // self.minibatches


class IPPO(MAPPO):
    """PPO with critics that see only their own agent's observation."""

    critic = "local"
    independent = True


class PPOLoss(LossModule):
    """For all groups at once. The policy's terms are means over the steps at which each agent acted.

    A minibatch holds `advantage`, `value_target`, `action_log_prob` and `active`, `[stack, sequence, time, agent]`.
    """

    def __init__(self, policy: Policy, critic: Critic, algo: MAPPO) -> None:
        super().__init__()
        self.policy, self.critic, self.algo = policy, critic, algo

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        algo, active, target = self.algo, minibatch["active"], minibatch["value_target"]

        def mean(terms: Tensor) -> Tensor:
            return agent_mean(terms, active).mean(1)

        log_prob, entropy = self.evaluate_actions(minibatch)
        log_ratio = torch.where(active, log_prob, 0) - minibatch["action_log_prob"]
        value, mean_entropy = self.critic(self.critic.encode(minibatch)), mean(entropy)
        errors = of_learners(for_each_seed(algo.value_loss, value, target), minibatch, self.policy.contract)
        out = {
            "loss_policy": -mean(for_each_seed(algo.surrogate, log_ratio.exp(), minibatch["advantage"])),
            "loss_entropy": -mean_entropy * algo.per_seed("entropy"),
            "loss_critic": errors.flatten(1).mean(1),
            "entropy": mean_entropy.detach(),
        }
        with torch.no_grad():
            change = log_ratio.expm1()
            out["kl"] = mean(change - log_ratio)  # Schulman's estimate of KL(old, new).
            out["clip_fraction"] = mean((change.abs() > algo.clip).float())
            out["explained_variance"] = 1 - _variance(target - value) / _variance(target).clamp_min(1e-8)
        return TensorDict(out, batch_size=minibatch.shape[:1])

    def evaluate_actions(self, minibatch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action and the entropy of its policy, groups side by side."""
        log_probs, entropies, length = [], [], minibatch.shape[2]
        for actor in self.policy.actors:
            steps = turns_of(self.policy, actor.group)
            turn = at(minibatch.select(actor.group.name, "is_init"), steps)
            distribution = actor(turn)
            log_probs.append(spread(distribution.log_prob(turn), steps, length))
            entropies.append(spread(distribution.entropy, steps, length))
        return torch.cat(log_probs, -1), torch.cat(entropies, -1)


def _variance(x: Tensor) -> Tensor:
    rows = x.flatten(1)
    return (rows - rows.mean(1, keepdim=True)).square().mean(1)


class PPOLearner(Learner):
    algo: MAPPO
    unsaved = (*Learner.unsaved, "_pool")
    draws_at_once = True

    def __init__(self, algo: MAPPO, rng: Random, policy: Policy, num_envs: int) -> None:
        self.critic = Critic(rng.fork("critic"), policy, algo.critic, with_actions=False)
        self.returns = RunningMoments(len(rng), policy.contract.n_agents, rng.device, decay=0.95)
        loss = PPOLoss(policy, self.critic, algo)
        super().__init__(algo, policy, loss, {"critic": self.critic, "returns": self.returns})
        self._pool: TensorDictBase | None = None
        if algo.minibatches > (count := num_envs * algo.steps // self.sequence_length // self.contract.block):
            pieces = "sequences" if self.contract.block == 1 else "blocks of envs that share their candidates, each"
            raise UserError(
                f"algo.minibatches is {algo.minibatches}, but a batch has only {count} {pieces} of "
                f"{self.sequence_length} steps. Lower it, or raise num_envs."
            )

    def minibatches(self, batch: TensorDict, rng: Random) -> Iterator[TensorDictBase]:
        sequences = self.prepare(batch)
        # Always the same tensors, which compiled code reads in place. Most are those of the rollout itself.
        pool = self._pool = sequences.contiguous() if self._pool is None else self._pool
        for key, x in sequences.items(True, True):
            if (kept := pool.get(key)).data_ptr() != x.data_ptr():
                kept.copy_(x)
        block = self.contract.block
        for order in rng.bits(self.algo.epochs, sequences.shape[1] // block).argsort(dim=-1, stable=True).unbind(1):
            for index in order.tensor_split(self.algo.minibatches, 1):
                if block > 1:
                    index = (index.unsqueeze(-1) * block + torch.arange(block, device=index.device)).flatten(1)
                yield TensorDict({"index": index}, index.shape)

    def prepared(self) -> dict[str, Tensor]:
        return (
            {f"the {key}": self._pool[key] for key in ("advantage", "value_target")} if self._pool is not None else {}
        )

    def prepare(self, batch: TensorDict) -> TensorDictBase:
        return self.sequences(self.with_targets(batch))

    def fetch(self, drawn: TensorDictBase) -> TensorDictBase:
        return take(self._pool, drawn["index"])

    @torch.no_grad()
    def with_targets(self, batch: TensorDict) -> TensorDictBase:
        """What the loss needs. GAE runs through every step, so an agent is credited for rewards after its turn."""
        batch = batch.copy()
        self.remember(batch, self.critic.encoders)
        estimates = self._estimates(batch)
        target = estimates["value_target"]
        if self.algo.normalise_values:
            self.returns.update(target)
        return self.without_next(batch).update(estimates | {"value_target": self.returns.normalise(target)})

    def _estimates(self, batch: TensorDictBase) -> dict[str, Tensor]:
        algo, contract, critic = self.algo, self.contract, self.critic
        value, following = (
            self.returns.denormalise(critic(encode(batch))) for encode in (critic.encode, critic.encode_next)
        )
        terminated, active = contract.terminated(batch), contract.team(batch, "active")
        td_error = contract.team(batch["next"], "reward") + algo.gamma * following * ~terminated - value
        advantage = discounted_sums(td_error, algo.gamma * algo.gae_lambda * ~(terminated | batch["next", "done"]))
        return {
            "advantage": standardise(advantage, active),
            "value_target": advantage + value,
            "action_log_prob": contract.team(batch, "action_log_prob"),
            "active": active,
        }


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solves `sums[t] = terms[t] + discounts[t] * sums[t + 1]` along the time of `[stack, env, time, agent]`.

    Each pass doubles the steps that are summed. TorchRL's GAE takes a pass for each step, or waits for the host.
    """
    for reach in (2**n for n in range((terms.shape[2] - 1).bit_length())):
        later, further = (pad(x[:, :, reach:], (0, 0, 0, reach)) for x in (terms, discounts))
        terms, discounts = torch.addcmul(terms, discounts, later), discounts * further
    return terms


def standardise(advantage: Tensor, active: Tensor) -> Tensor:
    """`[stack, env, time, agent]`, for each seed and agent apart, over the steps at which the agent acted."""
    centred = advantage - agent_mean(advantage, active)[:, None, None]
    return centred / (agent_mean(centred.square(), active)[:, None, None].sqrt() + 1e-6)
