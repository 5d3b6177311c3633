"""Four of VMAS's particle scenarios with a goal for each env and episode, as in Lowe et al. 2017.

VMAS draws one goal for the whole batch, and again only when all envs are reset together. All else stays as it is,
except that pictures do not give an agent its goal's colour, since VMAS has one colour for it in all envs.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vmas.scenarios.mpe import simple_adversary, simple_push, simple_reference, simple_speaker_listener
from vmas.simulator.core import Agent, World


class _Goal:
    """Stands for a landmark in a scenario's code, but is another landmark in each env."""

    def __init__(self, world: World) -> None:
        self.index = torch.zeros(world.batch_dim, dtype=torch.int64, device=world.device)
        self.state = SimpleNamespace(pos=None)
        self.color = torch.zeros(3, device=world.device)  # The scenarios can read only one colour for all envs.

    def draw(self, world: World, env_index: int | None) -> None:
        rows = slice(None) if env_index is None else slice(env_index, env_index + 1)
        self.index[rows] = torch.randint_like(self.index[rows], len(world.landmarks))
        positions = torch.stack([landmark.state.pos for landmark in world.landmarks], 1)
        self.state.pos = positions.take_along_dim(self.index[:, None, None], 1)[:, 0]

    def colours(self, world: World) -> Tensor:
        return torch.stack([landmark.color for landmark in world.landmarks])[self.index]


class _WithGoals:
    world: World
    n_goals = 1

    def reset_world_at(self, env_index: int | None = None) -> None:
        super().reset_world_at(env_index)  # type: ignore[misc]
        if env_index is None:
            self.goals = [_Goal(self.world) for _ in range(self.n_goals)]
        for goal in self.goals:
            goal.draw(self.world, env_index)
        self.assign_goals()

    def assign_goals(self) -> None:
        raise NotImplementedError


class SpeakerListener(_WithGoals, simple_speaker_listener.Scenario):
    def assign_goals(self) -> None:
        speaker, listener = self.world.agents
        speaker.goal_b, listener.color = self.goals[0], speaker.color

    def observation(self, agent: Agent) -> Tensor:
        return super().observation(agent) if agent.movable else self.goals[0].colours(self.world)


class Reference(_WithGoals, simple_reference.Scenario):
    n_goals = 2

    def assign_goals(self) -> None:
        for agent, goal in zip(self.world.agents, self.goals, strict=True):
            agent.goal_b, agent.color = goal, torch.full_like(agent.color, 0.25)

    def observation(self, agent: Agent) -> Tensor:
        observation = super().observation(agent)
        observation[:, 8:11] = agent.goal_b.colours(self.world)
        return observation


class Adversary(_WithGoals, simple_adversary.Scenario):
    def assign_goals(self) -> None:
        for agent in self.world.agents:
            agent.goal = self.goals[0]
        black_and_green = torch.tensor([[0.15, 0.15, 0.15], [0.25, 0.75, 0.25]], device=self.world.device)
        for i, landmark in enumerate(self.world.landmarks):
            landmark.color = black_and_green[(self.goals[0].index == i).long()]


class Push(_WithGoals, simple_push.Scenario):
    def assign_goals(self) -> None:
        for agent in self.world.agents:
            agent.goal = self.goals[0]
            if not agent.adversary:
                agent.color = torch.full_like(agent.color, 0.25)

    def observation(self, agent: Agent) -> Tensor:
        observation = super().observation(agent)
        if not agent.adversary:
            observation[:, 4:7] += 0.5 * torch.nn.functional.one_hot(agent.goal.index + 1, 3)
        return observation


SCENARIOS: dict[str, Any] = {
    "simple_speaker_listener": SpeakerListener,
    "simple_reference": Reference,
    "simple_adversary": Adversary,
    "simple_push": Push,
}
