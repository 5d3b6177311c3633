"""Returns and advantages. Rewards and values are `[..., env, time, agent]`, with the groups side by side."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from marl.nets.policy import Policy
from marl.specs.contract import Contract


def advantages(
    policy: Policy, batch: TensorDictBase, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Return each agent's generalised advantage estimate (Schulman et al. 2016), from its own reward.

    It runs through every step, so an agent is credited for rewards after its turn. `next_value` counts at a time limit,
    but not after an ending.
    """
    terminated, reward = policy.contract.terminated(batch), policy.contract.team(batch["next"], "reward")
    td_error = reward + gamma * next_value * ~terminated - value
    return discounted_sums(td_error, gamma * gae_lambda * ~(terminated | batch["next", "done"]))


def lambda_returns(
    policy: Policy, batch: TensorDictBase, next_value: Tensor, gamma: float, td_lambda: float, team: bool = False
) -> Tensor:
    """Return each agent's `reward + gamma * ((1 - td_lambda) * next_value + td_lambda * next return)`.

    With `td_lambda=0` that is the one-step target of Q-learning. An agent who waits has no action to value, so its
    return follows the real rewards up to its next turn. At a time limit and at the batch's end `next_value` counts in
    full, and after an ending not at all.

    Args:
        team: whether `next_value[..., 1]` is the whole team's. The reward is then the mean of the agents', and the
            result `[..., 1]` is the mean over those who act.
    """
    contract, after = policy.contract, batch["next"]
    reward, left = contract.team(after, "reward"), contract.terminated(batch)
    if team:
        reward = reward.mean(-1, keepdim=True)
    next_value = next_value.masked_fill(after["terminated"] if team else left, 0)
    last = torch.arange(batch.shape[-1], device=reward.device).unsqueeze(-1) == batch.shape[-1] - 1
    goes_on = ~(after["done"] | last) if team else ~(after["done"] | last | left)
    real = td_lambda * goes_on
    if contract.waits:
        real = torch.where(contract.team(after, "active") | left, real, goes_on.float())
    returns = discounted_sums(reward + gamma * (1 - real) * next_value, gamma * real)
    return mean_over_acting(returns, contract.team(batch, "active")) if team and contract.waits else returns


def returns_to_go(reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    """Sum the discounted rewards `[..., time, agent]` from each step to the end of its episode, or of the batch."""
    returns = list(reward.unbind(-2))
    for t in reversed(range(len(returns) - 1)):
        returns[t] = returns[t] + gamma * returns[t + 1] * ~done[..., t, :]
    return torch.stack(returns, -2)


def mean_over_acting(values: Tensor, active: Tensor) -> Tensor:
    """Average `[..., agent]` over the agents who act, or over all at a step where none does, giving `[..., 1]`."""
    counted = active | ~active.any(-1, keepdim=True)
    return (values * counted).sum(-1, keepdim=True) / counted.sum(-1, keepdim=True)


def until_next_turn(
    contract: Contract, minibatch: TensorDictBase, reward: Tensor, future: Tensor, gamma: float
) -> Tensor:
    """Where an agent waits, replace the estimate `future[stack, sequence, time, agent]` with what happened.

    A waiting agent's own observation need not show what it did: a speaker does not see its message. So a
    learner without a central Q credits an action with the real rewards up to its next turn, or the sequence's end.
    """
    if not contract.waits:
        return future
    after = minibatch["next"]
    waits = ~(contract.team(after, "active") | after["done"] | contract.terminated(minibatch))
    futures = list(future.unbind(2))
    for t in reversed(range(len(futures) - 1)):
        futures[t] = torch.where(waits[:, :, t], reward[:, :, t + 1] + gamma * futures[t + 1], futures[t])
    return torch.stack(futures, 2)


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]` along the time of `[..., time, agent]`.

    Each pass doubles the steps that are summed. TorchRL's GAE takes a pass for each step, or waits for the host.
    """
    for reach in (2**n for n in range((terms.shape[-2] - 1).bit_length())):
        later, further = (pad(x[..., reach:, :], (0, 0, 0, reach)) for x in (terms, discounts))
        terms, discounts = torch.addcmul(terms, discounts, later), discounts * further
    return terms
