"""Collecting batches `[stack, env, time]` in the format that `envs.contract` describes."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from marl.envs.game_env import GameEnv
from marl.envs.snapshots import NotRestored, restore, snapshot
from marl.envs.spaces import Data
from marl.errors import UserError
from marl.nets.policy import Policy
from marl.notices import tell
from marl.randomness import Random, global_seed, global_state


class Rollout(Protocol):
    def collect(self, rng: Random) -> TensorDict:
        """The next batch, with exploration noise from `rng`. The guard has yet to `verify` it."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns whether the episodes go on where they were. If not, new ones start."""


def make_rollout(env: EnvBase, policy: Policy, steps: int, rng: Random) -> Rollout:
    """Start the first episodes. `rng` has one row per seed."""
    env.guard.deferred = True
    return (GameRollout if isinstance(env, GameEnv) else CollectorRollout)(env, policy, steps, rng)


class _Storage:
    """Tensors `[env, time, ...]`, allocated at the first write."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.tensors: Data = {}

    def write(self, t: int, row: Data) -> None:
        if not self.tensors:
            self.tensors = {key: x.new_empty((len(x), self.steps, *x.shape[1:])) for key, x in row.items()}
            self._columns: list[list[Tensor]] = [[x[:, i] for x in self.tensors.values()] for i in range(self.steps)]
        torch._foreach_copy_(self._columns[t], [row[key] for key in self.tensors])


class GameRollout:
    """Steps a game's tensor functions into storage that is allocated once and overwritten by every batch."""

    def __init__(self, env: GameEnv, policy: Policy, steps: int, rng: Random) -> None:
        self.env, self.policy, self.steps = env, policy, steps
        env.seed_stack(rng)
        env.restart()
        self._memory: Data = {}
        self._before, self._after = _Storage(steps), _Storage(steps)
        self._batch: TensorDict | None = None

    @torch.no_grad()
    def collect(self, rng: Random) -> TensorDict:
        env, policy, turns = self.env, self.policy, self.env.turns
        policy.reseed(rng)
        lead = (policy.stack, env.batch_size[0] // policy.stack)
        # A CPU can look whether any episode ended. A GPU would have to wait for that, so it always resets.
        may_look = env.device.type == "cpu"
        generators = global_state(env.device)
        seen = env.look()
        for t in range(self.steps):
            inputs = {key: x.unflatten(0, lead) for key, x in seen.items() if key[0] != "state"}
            turn = policy.turns[t % len(turns)] if policy.turns else None
            acted = policy.act(inputs | self._memory, explore=True, turn=turn)
            self._memory = {key: acted[key] for key in policy.memories}
            row = seen | {key: x.flatten(0, 1) for key, x in acted.items()}
            row.pop(("success",), None)
            # Stored first: an observation may be a view of a state that `step` changes in place.
            self._before.write(t, row)
            outcome = env.advance(env.guard.admit(row))
            seen = env.look()
            self._after.write(t, {("next", *key): x for key, x in (seen | outcome).items()})
            done = outcome["done",][:, 0]
            if (t + 1) % (len(turns) or 1) == 0 and (not may_look or done.any()):
                env.restart(done)
                seen = env.look()
        if generators != global_state(env.device):
            raise UserError(
                "The game drew from a global generator, so its runs could be neither repeated nor resumed. "
                "Draw from `rng` instead: rng.uniform(3), rng.normal(2), rng.integers(5)."
            )
        if self._batch is None:
            tensors = self._before.tensors | self._after.tensors
            self._batch = TensorDict({key: x.unflatten(0, lead) for key, x in tensors.items()}, (*lead, self.steps))
        if len(turns) > 1 and self._batch["next", "done"].unflatten(2, (-1, len(turns)))[:, :, :, :-1].any():
            raise UserError(
                f"An episode ended in the middle of a round, but the game promises the turns {turns}. End episodes "
                "only after the last turn, or remove `turns` and say whose turn it is in `active`."
            )
        return self._batch

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.snapshot(), "memory": {key[0]: x for key, x in self._memory.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        self.env.restore(state["env"])
        self._memory = {(name, "memory_after"): x.to(self.env.device) for name, x in state["memory"].items()}
        return True


class CollectorRollout:
    """Any other TorchRL env, through a stock `Collector`. One seed only.

    Such an env may draw from the global generators, so they are seeded afresh for each batch.
    """

    def __init__(self, env: EnvBase, policy: Policy, steps: int, rng: Random) -> None:
        self.env, self.policy = env, policy
        self._seed = rng.seeds()[0]
        with global_seed(self._seed, env.device):
            frames = steps * env.batch_size.numel()
            self.collector = Collector(
                env,
                policy,
                frames_per_batch=frames,
                track_traj_ids=False,
                auto_register_policy_transforms=False,
            )
        self._restart(self._seed)

    def _restart(self, seed: int) -> None:
        with global_seed(seed, self.env.device):
            self.env.set_seed(seed)
            self.collector.reset()

    def collect(self, rng: Random) -> TensorDict:
        self.policy.reseed(rng)
        with global_seed(rng.fork("globals").seeds()[0], self.env.device):
            return self.policy.contract.read_batch(self.collector.rollout(), self.policy.extras)

    # The collector's own state_dict holds neither the env's state nor the step that it is about to take.
    def state_dict(self) -> dict[str, Any]:
        return {"env": snapshot(self.env), "step": self.collector._carrier.to_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        try:
            restore(self.env, state["env"])
        except NotRestored as reason:
            tell(f"Warning: new episodes start, so the run will differ from an unbroken one. In this env, {reason}.")
            self._restart(Random.from_seeds([self._seed]).fork("restart").seeds()[0])
            return False
        self.collector._carrier.update(state["step"])
        return True
