"""A user's network as the whole actor of a group. The distributions, masks and sampling stay marl's."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from marl.errors import UserError
from marl.nets.actor import Actor, BaseActor
from marl.nets.distributions import CompositeDistribution, Head, Style, choice_kind, make_head
from marl.nets.encoders import BaseEncoder, Batch, copies_of
from marl.nets.messages import AutoregressiveDistribution, logits_and_carry, symbol_inputs
from marl.nets.models import ModelConfig, TeamModel
from marl.nets.own_networks import Inputs, Observations, OwnNetwork, spec_of
from marl.nets.team_actor import TeamActor
from marl.randomness import Random
from marl.specs.blocks import pooled, pooled_observations
from marl.specs.contract import Action, Group
from marl.specs.spaces import Data, Space, dotted, unnest


def make_actor(rng: Random, group: Group, model: ModelConfig, style: Style) -> BaseActor:
    if model.network is not None:
        return OwnActor(rng, group, model, style)
    return TeamActor(rng, group, model, style) if isinstance(model, TeamModel) else Actor(rng, group, model, style)


class OwnEncoder(BaseEncoder):
    """Carries the memory of a user's network through a batch. Its features are that network's outputs."""

    def __init__(self, network: OwnNetwork, observations: Observations, group: Group, memory_key: Any) -> None:
        super().__init__(memory_key, group.n_agents, network.copies, network.state_size)
        self.network, self.observations, self.name, self._group = network, observations, group.name, group
        self.knows_agent, self.sees_group = "agent" in network.takes, network.sees_group

    def inputs(self, batch: Batch) -> Inputs:
        return {"observation": self.observations(pooled_observations(self._group, batch))}

    def forward(self, batch: Batch) -> Any:
        return self.unroll(batch)[0] if self.state_size else self.step(batch)[0]

    def encode_next(self, batch: TensorDictBase) -> Any:
        after = batch["next"]
        return self._run(self.inputs(after), after[self.name, "active"], self.memory_at_next(batch))[0]

    def memory_at_next(self, batch: TensorDictBase) -> Tensor | None:
        return self._group.passed_on(self.states(batch), batch["next"]) if self.state_size else None

    def step(self, data: Batch) -> tuple[Any, Tensor | None]:
        memory = data[self.memory_key] if self.state_size else None
        return self._run(self.inputs(data), data[self.name, "active"], memory)

    def states(self, batch: Batch) -> Any:
        return self.unroll(batch)[1] if self.state_size else None

    def unroll(self, batch: Batch) -> tuple[Any, Tensor]:
        """The outputs and the memory after each step of `[stack, env, time]`."""
        inputs, active, memory, steps = self.inputs(batch), batch[self.name, "active"], None, []
        for t, fresh in enumerate(self._group.starts(batch).unbind(2)):
            before = (batch[self.memory_key][:, :, 0] if memory is None else memory) * ~fresh
            steps.append(self._run(tree_map(lambda x, t=t: x[:, :, t], inputs), active[:, :, t], before))
            memory = steps[-1][1]
        return tree_map(lambda *xs: torch.stack(xs, 2), *steps)

    def update_normaliser(self, batch: Batch) -> None:
        self.observations.update_normaliser(pooled_observations(self._group, batch))

    def _run(self, inputs: Inputs, active: Tensor, memory: Tensor | None) -> tuple[Any, Tensor | None]:
        # A symbol-by-symbol network runs later, inside its distribution.
        return (inputs, None) if "previous" in self.network.takes else self.network.run(inputs, active, memory)


class OwnActor(BaseActor):
    """An actor whose logits, action values or means come from the module that `model.network` names."""

    encoder: OwnEncoder

    def __init__(self, rng: Random, group: Group, model: ModelConfig, style: Style) -> None:
        super().__init__(group, model, style)
        key, spaces = f"groups.{group.name}.network", [action.space for action in group.actions]
        if any(action.among for action in group.actions):
            raise UserError(f"{key} cannot make picks, which need the pointer network. Use model.encoder instead.")
        observations = Observations(rng, pooled(group).observations, model, 2, copies_of(group, model))
        examples: dict[str, Any] = {"observation": observations.example}
        if len(spaces) == 1 and spaces[0].kind == "category" and len(spaces[0].shape) == len(set(spaces[0].sizes)) == 1:
            examples["previous"] = lambda *lead: torch.zeros(*lead, spaces[0].n)
        specs = {"observation": spec_of(observations.spaces, 2), "action": spec_of(spaces, 2)}
        network = OwnNetwork(rng, key, model.network, group, model, specs, examples)
        self.encoder = OwnEncoder(network, observations, group, (group.name, "memory"))
        # Before tanh, for a network that gives only the mean of a continuous action.
        gaussian = [space for space in spaces if not space.discrete and style == "stochastic"]
        self.spreads = nn.ParameterDict(
            {
                "_".join(space.key): torch.zeros(len(rng), network.copies, space.components, device=rng.device)
                for space in gaussian
            }
        )

    def distribution(self, features: Any, data: Batch, repeats: int = 1) -> CompositeDistribution:
        active, network = data[self.group.name, "active"], self.encoder.network
        if "previous" in network.takes:
            (action,) = self.group.actions
            speak = functools.partial(self._next_symbol, network.to_rows(features, active), active)
            space, kind = action.space, choice_kind(action.space, self.style)
            recorded = data.get(space.key, None)
            return CompositeDistribution(
                [AutoregressiveDistribution(space, speak, active, action.legal(data), recorded, kind)]
            )
        outputs: Data = unnest(features, ()) if isinstance(features, Mapping) else {("action",): features}
        heads = [self._head(action, outputs, data, active) for action in self.group.actions]
        return CompositeDistribution(heads, {dotted(key): x for key, x in outputs.items()})

    def _next_symbol(self, rows: Inputs, active: Tensor, previous: Tensor, carry: Any, position: int) -> Any:
        network = self.encoder.network
        last = network.to_rows({"previous": previous}, active)["previous"]
        result = network(None, **rows | symbol_inputs(network.module, last, carry, position))
        logits, carry = logits_and_carry(network.label, result, last)
        return network.from_rows(logits, active), carry

    def _head(self, action: Action, outputs: Data, data: Batch, active: Tensor) -> Head:
        """Takes the action's entry out of `outputs`."""
        space, label = action.space, self.encoder.network.label
        key = next((key for key in (space.key[1:], space.key[2:]) if key in outputs), None)
        if key is None:
            raise UserError(
                f"{label} must return a dict with an entry '{dotted(space.key[2:]) or 'action'}', got the entries "
                f"{[dotted(key) for key in outputs]}."
            )
        raw = outputs.pop(key).float()
        shapes = [(*space.choice_shape, space.n)] if space.discrete else [space.shape, (*space.shape, 2)]
        if _squeezed(got := raw.shape[active.ndim :]) not in map(_squeezed, shapes):
            wanted = " or ".join(str(["row", *shape]).replace("'", "") for shape in shapes)
            meaning = "a logit for each value" if space.discrete else "a mean, or a mean and a spread"
            raise UserError(
                f"For {dotted(space.key)}, {label} must give {meaning}: {wanted}. Each row has {list(got)}."
            )
        if space.discrete:
            return make_head(action, raw.reshape(*active.shape, -1), data, self.style)
        return make_head(
            action, self._continuous(space, raw.reshape(*active.shape, space.components, -1)), data, self.style
        )

    def _continuous(self, space: Space, raw: Tensor) -> Tensor:
        if self.style != "stochastic":
            return raw[..., 0]
        if raw.shape[-1] == 2:
            return raw.mT.flatten(-2)
        spread = self.spreads["_".join(space.key)]
        spread = spread.view(len(spread), *[1] * (raw.ndim - 4), *spread.shape[1:])
        return torch.cat([raw[..., 0], spread.expand(raw.shape[:-1])], -1)


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]
