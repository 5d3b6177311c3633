"""Seats partners beside a policy. A seat is one agent in one env."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.nets.actor import Actor, BaseActor
from marl.nets.distributions import CompositeDistribution
from marl.nets.encoders import Batch
from marl.nets.modules import with_frozen_matched
from marl.nets.players import Player
from marl.randomness import Random
from marl.specs.contract import Group
from marl.specs.spaces import Data


@dataclass(eq=False)
class Seating:
    """A partner and the seats that it takes in one group. It runs for the whole group, and acts only in those.

    Attributes:
        partner: an actor for the group, or `Copies` of the group's actor.
        seats: booleans that broadcast to `[stack, env, agent]`.
        number: names the stream of random numbers that the partner draws from.
    """

    partner: Any
    seats: Tensor
    number: int = 1

    @classmethod
    def of_agents(cls, partner: BaseActor, agents: Sequence[int], device: torch.device, number: int = 1) -> "Seating":
        """Give the partner the same agents in every env."""
        seats = torch.tensor([i in agents for i in range(partner.group.n_agents)], device=device)
        return cls(partner, seats.view(1, 1, -1), number)

    def take_over(self, others: Data, played: Data) -> Data:
        """Return the entries `[stack, env, agent, ...]` of `others`, with those of `played` in these seats."""
        result = {}
        for key, value in others.items():
            seats = self.seats.view(*self.seats.shape, *[1] * (value.ndim - self.seats.ndim))
            result[key] = played[key].where(seats, value)
        return result

    def hide(self, batch: TensorDict) -> TensorDict:
        """Mark the partner's agents as never active in a batch, so that to a loss they are part of the env."""
        name = self.partner.group.name
        keys = [(name, "active"), ("next", name, "active")]
        return batch.copy().update({key: batch[key] & ~self.seats.unsqueeze(2) for key in keys})

    def state_dict(self) -> dict[str, Any]:
        return {"copies": self.partner.state_dict(), "seats": self.seats}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.partner.load_state_dict(state["copies"])
        self.seats.copy_(state["seats"])


class Pool(Player):
    """A partner made of several actors. For each episode, one member is drawn and gets all the seats.

    All members run at every step.

    Args:
        samples_gates: whether a stored member draws its choice to talk. Otherwise it is greedy, as it is alone.
    """

    def __init__(self, group: Group, members: Sequence[BaseActor], samples_gates: bool = False) -> None:
        super().__init__(group, members, share_noise=samples_gates)
        self.samples_gates = samples_gates
        self.members: Any = nn.ModuleList(members)
        self.noise_size = 1 + max(member.noise_size for member in members)
        self._drawn_key = (group.name, "partner")
        self.carried = (self._drawn_key, *dict.fromkeys(key for member in members for key in member.carried))
        self.talks = any(member.talks for member in members)

    def carry(self, data: Data, noise: Tensor) -> Data:
        """Draw the index of the member that plays, `[..., agent, 1]`, when an episode starts, and else keep it."""
        drawn = (noise[..., :1, -1:] * len(self.members)).floor().expand(*noise.shape[:-1], 1)
        index = torch.where(data["is_init",].unsqueeze(-1), drawn, data.get(self._drawn_key, drawn))
        of_members = ChainMap(*(member.carry(data, noise) for member in self.members if member.carried))
        return {**of_members, self._drawn_key: index}

    def next_distribution(self, batch: TensorDictBase) -> CompositeDistribution:
        after = batch["next"].copy().set(self._drawn_key, batch[self._drawn_key])
        return self.distribution(self.encoder.encode_next(batch), after)

    def choose(self, features: Any, data: Batch, noise: Tensor) -> Data:
        index, actions = data[self._drawn_key].squeeze(-1), dict[Any, Tensor]()
        for i, (member, encoded) in enumerate(zip(self.members, features, strict=True)):
            joint = member.distribution(encoded, data)
            played = joint.sample(noise[..., : member.noise_size]) if member.draws else joint.mode()
            if i == 0:
                actions = {action.space.key: played[action.space.key] for action in self.group.actions}
            else:
                actions = Seating(member, index == i).take_over(actions, played)
        return actions


class Copies:
    """A partner made of frozen copies of an actor that learns, as in self-play. Env `i` has copy `i % count`.

    The copies are stacked like seeds, so all of them cost one forward pass. They explore as the actor does, and use its
    noise and its memory in their seats.
    """

    def __init__(self, rng: Random, actor: BaseActor, count: int, num_envs: int) -> None:
        self.group, self.count = actor.group, count
        self._actor, self._stack, self._num_envs = actor, len(rng), num_envs
        self._stacked = Actor(rng.split(count), actor.group, actor.model, actor.style).requires_grad_(False)
        with_frozen_matched(self._stacked, actor.state_dict())
        # The envs of each copy, with some repeated so that all have as many.
        padded = torch.arange(num_envs + -num_envs % count, device=rng.device)
        self._envs = padded.view(-1, count).T.flatten() % num_envs

    def update(self, seed: int, copy: int) -> None:
        """Give one copy the weights that the actor now has."""
        for kept, now in zip(self.state_dict().values(), self._actor.state_dict().values(), strict=True):
            kept.view(self._stack, self.count, -1)[seed, copy] = now.view(self._stack, -1)[seed]

    def act(self, data: Data, noise: Tensor) -> Data:
        """Return the actions and the next memory for one step `[stack, env, agent, ...]`."""
        inputs = {key: self._by_copy(x) for key, x in data.items() if key[0] == self.group.name}
        features, memory = self._stacked.encoder.step(inputs)
        played = self._stacked.distribution(features, inputs).sample(self._by_copy(noise), self._actor.exploration)
        if memory is not None:
            played[self.group.name, "memory_after"] = memory
        return {key: self._by_env(x) for key, x in played.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._stacked.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stacked.load_state_dict(state)

    def _by_copy(self, x: Tensor) -> Tensor:
        return x.index_select(1, self._envs).view(len(x) * self.count, -1, *x.shape[2:])

    def _by_env(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.count)).transpose(1, 2).flatten(1, 2)[:, : self._num_envs]
