"""Finds information that a team model's cell passes between agents without `send`.

The cell is called in pairs of situations that one agent must not be able to tell apart, with a stand-in for `send`.
"""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from marl.nets.encoders import nested
from marl.nets.sending import Unrolled
from marl.randomness import Random
from marl.specs.contract import Group

ROWS = 32


@dataclass(frozen=True)
class _Situation:
    """A cell's inputs, and what `send` returns in each round. Tensors are `[row, agent, ...]`.

    Attributes:
        messages: one tensor for each round.
        reaches: likewise, `[row, receiver, sender]`.
    """

    code: Tensor
    state: Tensor
    observation: Any
    active: Tensor
    messages: list[Tensor]
    reaches: list[Tensor]


class _Probe:
    """Calls a copy of the cell, and watches one agent: its next state, what it sends, and its gate."""

    def __init__(self, unrolled: Unrolled) -> None:
        self._cell, self._takes = copy.deepcopy(unrolled.cell).cpu(), unrolled.takes
        self.agent, self.gated = 0, False
        # A weight that starts at zero would hide a path that training opens.
        for weight in self._cell.parameters():
            if weight.requires_grad:
                weight.add_(torch.arange(1, weight.numel() + 1).sin().view_as(weight), alpha=0.1)

    def __call__(self, situation: _Situation) -> Tensor:
        """Return all that the agent computes, `[row, feature]`."""
        outputs, arrivals = [], zip(situation.messages, situation.reaches, strict=True)

        def send(messages: Tensor, gate: Tensor | None = None) -> tuple[Tensor, ...]:
            outputs.append(messages.clone())
            if gate is not None:
                outputs.append(gate.unsqueeze(-1))
                self.gated = True
            return tree_map(torch.clone, next(arrivals))

        inputs = tree_map(torch.clone, {name: getattr(situation, name) for name in self._takes})
        state = self._cell(situation.code.clone(), situation.state.clone(), send, **inputs)
        return torch.cat([x[:, self.agent].float() for x in (state, *outputs)], -1)

    def changed(self, situation: _Situation, other: _Situation, name: str) -> _Situation:
        """Return the situation with the other agents' share of one input taken from `other`."""

        def mix(kept: Tensor, new: Tensor) -> Tensor:
            mixed = new.clone()
            mixed[:, self.agent] = kept[:, self.agent]
            return mixed

        return dataclasses.replace(situation, **{name: tree_map(mix, getattr(situation, name), getattr(other, name))})

    def notices(self, situation: _Situation, other: _Situation, name: str) -> bool:
        return not _same(self(situation), self(self.changed(situation, other, name))).all()


@torch.no_grad()
def find_bypass(unrolled: Unrolled, group: Group, state_size: int, drops: bool) -> str | None:
    """Return what an agent learns of the others without `send`, or None if it learns nothing.

    Args:
        drops: whether messages can be dropped.
    """
    probe = _Probe(unrolled)
    heard, other = _situations(unrolled, group, state_size)
    silence = [torch.zeros_like(x) for x in heard.messages]
    muted = dataclasses.replace(heard, messages=silence, reaches=[torch.zeros_like(x) for x in heard.reaches])
    for agent in range(group.n_agents):
        probe.agent = agent
        for name in ("code", "state", *sorted(unrolled.takes)):
            if probe.notices(muted, other, name):
                return f"the others' `{name}`, even when no message reaches it"
        for name in ("code", "state"):
            if probe.notices(heard, other, name):
                return f"the others' `{name}` itself, and not only on the messages that `send` returns"
        unreached = [x.index_fill(1, torch.tensor([agent]), False) for x in heard.reaches]
        deaf = dataclasses.replace(heard, reaches=unreached)
        can_miss = drops or probe.gated or (group.active_key is not None and not group.together)
        if can_miss and probe.notices(deaf, other, "messages"):
            return "messages that do not reach it, by the second result of `send`"
        if "observation" in unrolled.takes and _reads_observations(probe, heard, other):
            return "the others' `observation`, beyond deciding whom it hears"
    return None


def _reads_observations(probe: _Probe, heard: _Situation, other: _Situation) -> bool:
    """Whether the others' observations do more than remove a lone message, as an edge of a graph may."""
    nobody = [torch.zeros_like(x) for x in heard.reaches]
    unheard = probe(dataclasses.replace(heard, reaches=nobody))
    for i in range(len(nobody)):
        reaches = [x.clone() for x in nobody]
        reaches[i][:, probe.agent] = _one_sender(probe.agent, heard.active.shape[1])
        lone = dataclasses.replace(heard, reaches=reaches)
        before, after = probe(lone), probe(probe.changed(lone, other, "observation"))
        if not (_same(before, after) | _same(before, unheard) | _same(after, unheard)).all():
            return True
    return False


def _one_sender(receiver: int, n_agents: int) -> Tensor:
    """Another agent in each row, as flags `[row, sender]`."""
    senders = (receiver + 1 + torch.arange(ROWS) % max(n_agents - 1, 1)) % n_agents
    return senders.unsqueeze(1) == torch.arange(n_agents)


def _situations(unrolled: Unrolled, group: Group, state_size: int) -> tuple[_Situation, _Situation]:
    """Two random situations. In the first, all agents are active and hear each other."""
    rng, n = Random.from_seeds([0, 1]), group.n_agents
    codes, states = (rng.normal(ROWS, n, state_size).tanh() for _ in range(2))
    messages = rng.normal(unrolled.rounds, ROWS, n, unrolled.message_size)
    active = torch.stack([torch.ones(ROWS, n, dtype=torch.bool), rng.uniform(ROWS, n)[0] < 0.5])
    reaches = [~torch.eye(n, dtype=torch.bool).expand(ROWS, n, n)] * unrolled.rounds
    observations = [space.example(2, ROWS, n) for space in group.observations]
    for x in observations:  # In half of the rows all agents are in one place, so that any radius joins them.
        x[0, ::2] = x[0, ::2, :1].clone()
    first, second = (
        _Situation(
            codes[i],
            states[i],
            nested(group.observations, [x[i] for x in observations]),
            active[i],
            list(messages[i]),
            reaches,
        )
        for i in range(2)
    )
    return first, second


def _same(first: Tensor, second: Tensor) -> Tensor:
    """Whether each row is the same in both, up to rounding."""
    return torch.isclose(first, second, rtol=1e-5, atol=1e-5, equal_nan=True).all(1)
