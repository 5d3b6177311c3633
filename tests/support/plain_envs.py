"""Envs as users write them with TorchRL, PettingZoo or Gymnasium alone."""

import os
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class Line(EnvBase):
    """No groups: `action` moves a point left, not at all, or right. Nearer to 0 is better."""

    def __init__(self, num_envs, limit: int = 6):
        super().__init__(batch_size=[num_envs])
        self.limit = limit
        self.observation_spec = Composite(observation=Unbounded((num_envs, 1)), shape=[num_envs])
        self.action_spec = Categorical(3, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag.clone(), truncated=flag.clone(), shape=[num_envs])
        self.generator = torch.Generator()
        self.x, self.t = torch.zeros(num_envs, 1), torch.zeros(num_envs, 1)

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def draw(self):
        return torch.rand(self.x.shape, generator=self.generator) * 2 - 1

    def where(self, tensordict):
        return tensordict["_reset"] if tensordict is not None and "_reset" in tensordict else self.t >= 0

    def observe(self):
        return self.x.clone()

    def move(self, action):
        return (action[:, None] - 1) / 4

    def endings(self):
        return torch.zeros_like(self.t, dtype=torch.bool), self.t >= self.limit

    def _reset(self, tensordict):
        where = self.where(tensordict)
        self.x, self.t = torch.where(where, self.draw(), self.x), self.t * ~where
        return TensorDict(observation=self.observe(), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.x, self.t = self.x + self.move(tensordict["action"]), self.t + 1
        terminated, truncated = self.endings()
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return TensorDict(observation=self.observe(), reward=-self.x.abs(), **flags, batch_size=self.batch_size)


class Echo(EnvBase):
    """Name the number seen, from 2 to 5 inclusive: integer `Bounded` in a `Composite` of shape [n_envs, 1].

    It draws from the global generator, and asserts that it gets integers.
    """

    def __init__(self, n_envs, dtype=torch.int64, batch_size=None):
        super().__init__(batch_size=batch_size or [n_envs])
        group = (n_envs, 1)
        action = Bounded(2, 5, (*group, 1), dtype=dtype, domain="discrete")
        self.action_spec = Composite(agents=Composite(action=action, shape=group), shape=self.batch_size)
        seen = Composite(observation=Unbounded((*group, 4)), shape=group)
        self.observation_spec = Composite(agents=seen, shape=self.batch_size)
        self.reward_spec = Composite(
            agents=Composite(reward=Unbounded((*group, 1)), shape=group), shape=self.batch_size
        )
        self.number = torch.zeros(group, dtype=torch.int64)

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _out(self, **extra):
        agents = TensorDict(observation=torch.eye(4)[self.number], **extra, batch_size=self.number.shape)
        return TensorDict(agents=agents, batch_size=self.batch_size)

    def _reset(self, tensordict):
        fresh = torch.randint(4, self.number.shape)
        where = None if tensordict is None else tensordict.get("_reset", None)
        self.number = fresh if where is None else torch.where(where.view_as(fresh), fresh, self.number)
        return self._out()

    def _step(self, tensordict):
        action = tensordict["agents", "action"]
        assert action.dtype == torch.int64
        reward = (action == self.number[..., None] + 2).float()
        return self._out(reward=reward).set("done", torch.ones(*self.batch_size, 1, dtype=torch.bool))


class Leavers(ParallelEnv):
    """Each of four steps pays 1 for staying, or `bonus` once for leaving. It asserts that the gone do not act."""

    possible_agents: ClassVar = ["rich_0", "poor_0"]
    metadata: ClassVar = {}
    render_mode = None
    bonus: ClassVar = {"rich_0": 20.0, "poor_0": 1.5}

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.t += 1
        rewards = {agent: self.bonus[agent] if leave else 1.0 for agent, leave in actions.items()}
        gone = {agent: bool(leave) or self.t == 4 for agent, leave in actions.items()}
        self.agents = [agent for agent in self.agents if not gone[agent]]
        return dict.fromkeys(actions, self.t), rewards, gone, dict.fromkeys(actions, False), {a: {} for a in actions}


class MaskInInfo(Leavers):
    """Leaving is masked, through `info`."""

    def _masks(self):
        return {agent: {"action_mask": np.array([1, 0], np.int8)} for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        return super().reset()[0], self._masks()

    def step(self, actions):
        assert not any(actions.values())
        return *super().step(actions)[:4], self._masks()


class Dies(Leavers):
    def step(self, actions):
        os._exit(3)


class Unseeded(Leavers):
    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        seen, infos = super().reset()
        return {agent: np.random.default_rng().random(1) for agent in seen}, infos

    def step(self, actions):
        seen, *rest = super().step(actions)
        return {agent: np.random.default_rng().random(1) for agent in seen}, *rest
