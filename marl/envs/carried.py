"""Keep what a game and a policy carry from step to step in fixed tensors, which compiled code updates in place."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from marl.envs.game_env import GameEnv
from marl.specs.spaces import Data, dotted


class Carried:
    """The state of `env`, and a policy's `memory`, `[stack, env, ...]`."""

    def __init__(self, env: GameEnv, memory: Data) -> None:
        self._env, self.state = env, env.snapshot()
        self.memory = {key: x.clone() for key, x in memory.items()}

    @property
    def is_held(self) -> bool:
        """Whether the env has been neither stepped nor restored since `keep`."""
        return self._env.held()["t"] is self.state["t"]

    def copies(self) -> tuple[GameEnv, Data]:
        """Return an env in the carried state, which can be stepped without a change to any object, and the memory."""
        env: Any = object.__new__(type(self._env))
        vars(env).update(vars(self._env))
        env.hold(tree_map(torch.clone, self.state))
        return env, {key: x.clone() for key, x in self.memory.items()}

    def keep(self, env: GameEnv, memory: Data) -> None:
        """Copy these into the fixed tensors. Given the real env, it holds those from now on."""
        for kept, current in zip(tree_leaves(self.state), tree_leaves(env.held()), strict=True):
            kept.copy_(current)
        for key, current in memory.items():
            self.memory[key].copy_(current)
        if env is self._env:
            env.hold(self.state | {"state": dict(self.state["state"])})

    def by_name(self) -> dict[str, Tensor]:
        """Return each tensor as `[env, ...]`."""
        named = {f"state['{name}']": x for name, x in self.state["state"].items()}
        named |= {f"the env's {name}": x for name, x in self.state.items() if name != "state"}
        return named | {f"the memory of {dotted(key)}": x.flatten(0, 1) for key, x in self.memory.items()}
