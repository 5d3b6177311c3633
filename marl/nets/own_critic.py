"""A user's network as the critic of each group."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils._pytree import tree_map

from marl.errors import UserError
from marl.nets.critics import Actions, CentralCritic, Critic, LocalCritics, action_features, action_size, alone_with
from marl.nets.encoders import Batch, copies_of
from marl.nets.own_actor import OwnEncoder
from marl.nets.own_networks import Inputs, Observations, OwnNetwork, spec_of
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.specs.contract import Contract, Group
from marl.specs.spaces import Space


def make_critic(
    kind: type[CentralCritic | LocalCritics], rng: Random, policy: Policy, with_actions: bool, name: str = "critic"
) -> Critic:
    """The critic of the policy's groups: of this kind, or the user's with what that kind may see."""
    if policy.critic_model.critic is None:
        return kind(rng, policy, with_actions, name)
    return OwnCritic(rng, policy, kind.central, with_actions, name)


class _CriticEncoder(OwnEncoder):
    """Gathers one group's inputs, a row for each agent."""

    def __init__(self, rng: Random, policy: Policy, group: Group, central: bool, with_actions: bool, name: str) -> None:
        model, contract = policy.critic_model, policy.whole.contract
        own = Observations(rng, group.observations, model, 2, copies_of(group, model))
        state = Observations(rng, _state(contract), model, 1)
        specs: dict[str, Any] = {"observation": spec_of(group.observations, 2)}
        examples: dict[str, Any] = {"observation": own.example}
        sizes = {"action": action_size(group)} if with_actions else {}
        if central:
            specs["state"], examples["state"] = spec_of(state.spaces, 1), state.example
            sizes |= {"actions": sum(action_size(g) * g.n_agents for g in contract.groups)} if with_actions else {}
        for key, size in sizes.items():
            space = Space((key,), (key,), (size,), (size,), "real", "float32")
            specs[key], examples[key] = space.spec(), space.example
        network = OwnNetwork(rng, "model.critic", model.critic, group, model, specs, examples)
        if sizes and not sizes.keys() & network.takes:
            raise UserError(
                f"This algorithm's critic values actions, so {network.label} must take {' or '.join(sizes)}."
            )
        super().__init__(network, own, group, ("critic_memory", name, group.name))
        self.state, self.group, self.contract = state if "state" in network.takes else None, group, contract

    def inputs(self, batch: Batch) -> Inputs:
        """With the actions that were taken, if the batch has them."""
        inputs, active = super().inputs(batch), batch[self.name, "active"]
        if self.state is not None:
            seen = self.state({space.key: self._whole(batch, space) for space in self.state.spaces})
            inputs["state"] = tree_map(functools.partial(_for_each_agent, active), seen)
        if self.state_size and self.network.takes.keys() & {"action", "actions"} and "next" in batch:
            taken = {g.name: action_features(g, batch, batch[g.name, "active"]) for g in self.contract.groups}
            inputs |= self.action_inputs(taken, taken[self.name])
        return inputs

    def action_inputs(self, actions: Actions, own: Tensor) -> Inputs:
        """Each agent's row has its action in `own`, and the others' in `actions`."""
        if "actions" not in self.network.takes:
            return {"action": own}
        return {"action": own, "actions": torch.cat(alone_with(self.contract.groups, actions, self.group, own), -1)}

    def update_normaliser(self, batch: Batch) -> None:
        super().update_normaliser(batch)
        if self.state is not None:
            self.state.update_normaliser({space.key: self._whole(batch, space) for space in self.state.spaces})

    def _whole(self, batch: Batch, space: Space) -> Tensor:
        return batch[space.key if self.contract.state else space.env_key]


def _state(contract: Contract) -> Sequence[Space]:
    """The global state, or else every group's observations `[agent, ...]`. Their `env_key` is the batch's."""
    return contract.state or [
        replace(
            space,
            key=("state", group.name, *space.key[2:]),
            env_key=space.key,
            shape=(group.n_agents, *space.shape),
            low=_tiled(space.low, group),
            high=_tiled(space.high, group),
        )
        for group in contract.groups
        for space in group.observations
    ]


def _tiled(bound: tuple[float, ...], group: Group) -> tuple[float, ...]:
    return bound * (group.n_agents if len(bound) > 1 else 1)


def _for_each_agent(active: Tensor, x: Tensor) -> Tensor:
    return x.unsqueeze(active.ndim - 1).expand(*active.shape, *x.shape[active.ndim - 1 :])


class OwnCritic(Critic):
    """For each group, the module that `model.critic` names. It gives one value for each row."""

    encoders: list[Any]

    def __init__(self, rng: Random, policy: Policy, central: bool, with_actions: bool, name: str) -> None:
        groups = policy.contract.groups
        super().__init__(
            policy, [_CriticEncoder(rng.fork(g.name), policy, g, central, with_actions, name) for g in groups]
        )
        self.central = central

    def encode(self, batch: TensorDictBase) -> list[Any]:
        def memory_before(encoder: _CriticEncoder) -> Tensor | None:
            if not encoder.state_size:
                return None
            memories = torch.cat([batch[encoder.memory_key][:, :, :1], encoder.states(batch)[:, :, :-1]], 2)
            return memories * ~encoder.group.starts(batch)

        return [self._encoded(encoder, batch, memory_before(encoder)) for encoder in self.encoders]

    def encode_next(self, batch: TensorDictBase) -> list[Any]:
        return [self._encoded(encoder, batch["next"], encoder.memory_at_next(batch)) for encoder in self.encoders]

    def forward(self, encoded: Sequence[Any], actions: Actions | None = None) -> Tensor:
        own = [None if actions is None else actions[group.name] for group in self.groups]
        return torch.cat([self._value(i, encoded[i], actions, taken) for i, taken in enumerate(own)], -1)

    def deviation(self, encoded: Sequence[Any], actions: Actions, group: Group, own: Tensor) -> Tensor:
        i = self.groups.index(group)
        if not self.encoders[i].sees_group or group.n_agents == 1:
            return self._value(i, encoded[i], actions, own)
        # A network that sees the whole group would pass one agent's gradient to the others' actions.
        agents = torch.eye(group.n_agents, dtype=torch.bool, device=own.device).unsqueeze(-1)
        mixed = [torch.where(alone, own, actions[group.name]) for alone in agents]
        values = [self._value(i, encoded[i], {**actions, group.name: x}, x) for x in mixed]
        return torch.stack(values, -1).diagonal(0, -2, -1)

    def _encoded(self, encoder: _CriticEncoder, batch: TensorDictBase, memory: Tensor | None) -> TensorDict:
        entries = {"inputs": encoder.inputs(batch), "active": batch[encoder.name, "active"]}
        return TensorDict(entries | ({} if memory is None else {"memory": memory}), batch.batch_size)

    def _value(self, i: int, encoded: TensorDict, actions: Actions | None, own: Tensor | None) -> Tensor:
        encoder, active, inputs = self.encoders[i], encoded["active"], encoded["inputs"].to_dict()
        inputs |= {} if actions is None else encoder.action_inputs(actions, own)
        value, _ = encoder.network.run(inputs, active, encoded.get("memory", None))
        if not isinstance(value, Tensor) or value.numel() != active.numel():
            got = f"rows of {list(value.shape[active.ndim :])}" if isinstance(value, Tensor) else type(value).__name__
            raise UserError(f"As a critic, {encoder.network.label} must give one value for each agent, got {got}.")
        return value.float().reshape(active.shape)
