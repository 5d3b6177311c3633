"""Critics for a whole team of unlike groups. Values are `[stack, env, time, agent]`, groups side by side.

A critic first encodes a batch, then values what it encoded, with or without actions. So several sets of
actions can be valued for the cost of one pass through the encoders and their memory.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from marl.errors import UserError
from marl.nets.distributions import action_features, action_size
from marl.nets.encoders import Batch, Encoder, Observations, activity
from marl.nets.models import ModelConfig
from marl.nets.networks import Inputs, NetworkEncoder, spec_of
from marl.nets.policy import Policy
from marl.nets.stacking import MLP, fold, unfold
from marl.randomness import Random
from marl.specs.contract import Contract, Group
from marl.specs.spaces import Space

View = Literal["central", "local"]
"""Whether a critic sees what all agents observe and do, those of other policies too, or only what one agent does."""
Actions = Mapping[str, Tensor]
"""For each group, the features of its actions, `[stack, env, time, agent, feature]`."""


def team_encoder(rng: Random, contract: Contract, model: ModelConfig, name: str) -> Encoder:
    """Build an encoder of the global state, or else of all observations. `name` is that of its memory in a batch."""
    groups = contract.groups
    inputs = [(contract.state, 0)] if contract.state else [(g.observations, g.n_agents) for g in groups]
    inputs += [((activity(group),), group.n_agents) for group in groups]
    return Encoder(rng, inputs, model, ("critic_memory", name), None)


class Critic(nn.Module):
    """Gives a value for each agent of a policy's groups, from any observation. The keys of `model` size it.

    A central one is one network with an output for each agent, and a local one is a network for each group. The module
    of `model.critic` is built for each group, and is offered what that view allows.

    Args:
        view: `central` sees the global state, or else all observations. `local` sees each agent's own.
        with_actions: whether it also sees actions: everyone's, or each agent's own.
        number: tells a learner's critics apart, if it has several.
    """

    def __init__(
        self, rng: Random, policy: Policy, view: View = "central", with_actions: bool = False, number: int | None = None
    ) -> None:
        super().__init__()
        if view not in ("central", "local"):
            raise UserError("An algorithm's `critic` must be 'central' or 'local'. Give a module as model.critic.")
        model, seen = policy.critic_model, policy.whole.contract
        rng, name = (
            (rng.fork("critic"), "critic") if number is None else (rng.fork("critic", number), f"critic{number}")
        )
        self.number, self.with_actions = number, with_actions
        self.groups, self._everyone, self.central = policy.contract.groups, seen.groups, view == "central"
        self._is_joint = self.central and model.critic is None
        self.encoders: list[Any] = []
        self.encoder_modules = nn.ModuleList()
        self.bodies = nn.ModuleList()
        if model.critic is not None:
            self.encoders = [CriticEncoder(rng, policy, g, self.central, with_actions, name) for g in self.groups]
        elif self.central:
            self.encoders = [team_encoder(rng, seen, model, name)]
            n_actions = sum(action_size(group) * group.n_agents for group in seen.groups) if with_actions else 0
            self.body = _body(self.encoders[0], n_actions, model, policy.contract.n_agents)
        else:
            for group, model in ((actor.group, actor.model) for actor in policy.actors):
                inputs = [(group.observations, group.n_agents), ((activity(group),), group.n_agents)]
                encoder = Encoder(rng.fork(group.name), inputs, model, ("critic_memory", name, group.name), group)
                self.encoders.append(encoder)
                self.bodies.append(_body(encoder, action_size(group) if with_actions else 0, model, 1))
        self.encoder_modules.extend(self.encoders)

    def encode(self, batch: TensorDictBase) -> list[Any]:
        return [encoder(batch) for encoder in self.encoders]

    def encode_next(self, batch: TensorDictBase) -> list[Any]:
        return [encoder.encode_next(batch) for encoder in self.encoders]

    def forward(self, batch: TensorDictBase, actions: Batch | None = None, at_next: bool = False) -> Tensor:
        """Return the values `[..., agent]` at each step of a batch or, with `at_next`, at the step after it.

        Args:
            actions: under their keys in a batch, so the batch itself gives those that were taken. A group that is left
                out shows zeros, like an agent who waits.
        """
        if self.with_actions == (actions is None):
            raise UserError("A critic takes actions if it was built with with_actions=True, and only then.")
        if batch.ndim == 2:
            if isinstance(actions, TensorDictBase):
                actions = actions.unsqueeze(0)
            elif actions is not None:
                actions = {key: x.unsqueeze(0) for key, x in actions.items()}
            return self(batch.unsqueeze(0), actions, at_next).squeeze(0)
        encoded = self.encode_next(batch) if at_next else self.encode(batch)
        if actions is None:
            return self.value(encoded)
        steps, features = batch["next"] if at_next else batch, {}
        for group in self._everyone:
            active = steps[group.name, "active"]
            if actions.get(group.actions[0].space.key) is None:
                features[group.name] = torch.zeros(*active.shape, action_size(group), device=active.device)
            else:
                features[group.name] = action_features(group, actions, active)
        return self.value(encoded, features)

    def value(self, encoded: Sequence[Any], actions: Actions | None = None) -> Tensor:
        """Value what `encode` or `encode_next` gave."""
        if not self._is_joint:
            taken = [None if actions is None else actions[group.name] for group in self.groups]
            return torch.cat([self._value(i, encoded[i], actions, x) for i, x in enumerate(taken)], -1)
        x = encoded[0].squeeze(-2)
        if actions is not None:
            x = torch.cat([x, *(actions[group.name].flatten(-2) for group in self._everyone)], -1)
        return self.body(x)

    def deviation(self, encoded: Sequence[Any], actions: Actions, group: Group, other: Tensor) -> Tensor:
        """Return for each agent of `group` its value if it alone took its action in `other` instead."""
        i = self.groups.index(group)
        if self._is_joint:
            seen = encoded[0].expand(*other.shape[:-1], -1)
            values = self.body(torch.cat([seen, *_alone_with(self._everyone, actions, group, other)], -1))
            first = sum(earlier.n_agents for earlier in self.groups[:i])
            return values.diagonal(first, -2, -1)[..., : group.n_agents]
        if not self.encoders[i].sees_group or group.n_agents == 1:
            return self._value(i, encoded[i], actions, other)
        # A network that sees the whole group would pass one agent's gradient to the others' actions.
        agents = torch.eye(group.n_agents, dtype=torch.bool, device=other.device).unsqueeze(-1)
        mixed = [torch.where(alone, other, actions[group.name]) for alone in agents]
        each = [self._value(i, encoded[i], {**actions, group.name: x}, x) for x in mixed]
        return torch.stack(each, -1).diagonal(0, -2, -1)

    def _value(self, i: int, encoded: Any, actions: Actions | None, action: Tensor | None) -> Tensor:
        """Value the agents of group `i`, each with its entry in `action` and the others' in `actions`."""
        encoder = self.encoders[i]
        if not self.bodies:
            return encoder.value(encoded, actions, action)
        if action is not None:
            encoded = torch.cat([encoded, fold(action, encoder.copies)], -1)
        return unfold(self.bodies[i](encoded), encoder.copies).squeeze(-1)


def _body(encoder: Encoder, n_actions: int, model: ModelConfig, n_out: int) -> MLP:
    return MLP(encoder.rng, (encoder.n_out + n_actions, *model.critic_sizes, n_out), model.activation)


def _alone_with(groups: Sequence[Group], actions: Actions, group: Group, other: Tensor) -> list[Tensor]:
    """Return every group's actions in a row for each agent of `group`, where that agent's is the one in `other`."""
    alone = torch.eye(group.n_agents, dtype=torch.bool, device=other.device).unsqueeze(-1)
    rows = {name: taken.unsqueeze(-3) for name, taken in actions.items()}
    rows[group.name] = torch.where(alone, other.unsqueeze(-3), rows[group.name])
    return [rows[each.name].flatten(-2).expand(*other.shape[:-1], -1) for each in groups]


class CriticEncoder(NetworkEncoder):
    """Runs the module of `model.critic` for one group.

    The module may take actions at any layer, so a batch is encoded as its inputs and memory, and `value` calls it.
    """

    def __init__(self, rng: Random, policy: Policy, group: Group, central: bool, with_actions: bool, name: str) -> None:
        rng, model, contract = rng.fork(group.name), policy.critic_model, policy.whole.contract
        state = Observations(rng, _state(contract), model, 1)
        specs, examples, sizes = {}, {}, {}
        if with_actions:
            sizes["action"] = action_size(group)
        if central:
            specs["state"], examples["state"] = spec_of(state.spaces, 1), state.example
        if central and with_actions:
            sizes["actions"] = sum(action_size(g) * g.n_agents for g in contract.groups)
        for key, size in sizes.items():
            space = Space((key,), (key,), (size,), (size,), "real", "float32")
            specs[key], examples[key] = space.spec(), space.example
        memory_key = ("critic_memory", name, group.name)
        super().__init__(rng, "model.critic", model.critic, group, model, memory_key, specs, examples)
        if sizes and not sizes.keys() & self.network.takes:
            raise UserError(
                f"This algorithm's critic values actions, so {self.network.label} must take {' or '.join(sizes)}."
            )
        self.state, self.contract = state if "state" in self.network.takes else None, contract

    def forward(self, batch: Any) -> TensorDict:
        if not self.state_size:
            return self._encoded(batch, None)
        memories = torch.cat([batch[self.memory_key][:, :, :1], self.unroll(batch)[1][:, :, :-1]], 2)
        return self._encoded(batch, memories * ~self.group.starts(batch))

    def encode_next(self, batch: TensorDictBase) -> TensorDict:
        after = self.next_steps(batch)
        return self._encoded(after, after[self.memory_key] if self.state_size else None)

    def value(self, encoded: TensorDict, actions: Actions | None, action: Tensor | None) -> Tensor:
        active, inputs = encoded["active"], encoded["inputs"].to_dict()
        if actions is not None and action is not None:
            inputs |= self._action_inputs(actions, action)
        value, _ = self.network.run(inputs, active, encoded.get("memory", None))
        if not isinstance(value, Tensor) or value.numel() != active.numel():
            got = f"rows of {list(value.shape[active.ndim :])}" if isinstance(value, Tensor) else type(value).__name__
            raise UserError(f"As a critic, {self.network.label} must give one value for each agent, got {got}.")
        return value.float().reshape(active.shape)

    def inputs(self, batch: Batch) -> Inputs:
        """A network with memory also gets the actions that were taken, if the batch has them."""
        inputs, active = super().inputs(batch), batch[self.group.name, "active"]
        if self.state is not None:
            inputs["state"] = tree_map(functools.partial(_for_each_agent, active), self.state(*self._state_in(batch)))
        if self.state_size and self.network.takes.keys() & {"action", "actions"} and "next" in batch:
            taken = {g.name: action_features(g, batch, batch[g.name, "active"]) for g in self.contract.groups}
            inputs |= self._action_inputs(taken, taken[self.group.name])
        return inputs

    def update_normaliser(self, batch: Batch) -> None:
        super().update_normaliser(batch)
        if self.state is not None:
            self.state.update_normaliser(*self._state_in(batch))

    def _encoded(self, batch: TensorDictBase, memory: Tensor | None) -> TensorDict:
        entries = {"inputs": self.inputs(batch), "active": batch[self.group.name, "active"]}
        return TensorDict(entries if memory is None else entries | {"memory": memory}, batch.batch_size)

    def _action_inputs(self, actions: Actions, action: Tensor) -> Inputs:
        if "actions" not in self.network.takes:
            return {"action": action}
        return {
            "action": action,
            "actions": torch.cat(_alone_with(self.contract.groups, actions, self.group, action), -1),
        }

    def _state_in(self, batch: Batch) -> list[Tensor]:
        assert self.state is not None
        return [batch[space.key if self.contract.state else space.env_key] for space in self.state.spaces]


def _state(contract: Contract) -> Sequence[Space]:
    """Return the global state, or else every group's observations `[agent, ...]`. Their `env_key` is the batch's."""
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
