"""Collecting batches `[stack, env, time]` in the format that `specs.contract` describes."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase

from marl.envs.carried import Carried
from marl.envs.game_env import GameEnv
from marl.errors import UserError
from marl.nets.policy import NOBODY, Policy
from marl.randomness import Random, global_state
from marl.specs.spaces import Data, Key, dotted
from marl.training.collector import CollectorRollout

if TYPE_CHECKING:
    from marl.compile.compiler import Compiler
    from marl.compile.part import Part

LONGEST_CHECK = 1_000
"""The most steps of an episode over which compiled code is compared with eager code."""


class Rollout(Protocol):
    policy_seconds: float
    """How much of the time so far was the policy's."""

    def collect(self, rng: Random, acting: bool = True) -> TensorDict:
        """The next batch, with exploration noise from `rng`. It has yet to be checked, by the guard too.

        Without `acting`, a game gets placeholder actions, and no network runs.
        """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns whether the episodes go on where they were. If not, new ones start."""


def make_rollout(env: EnvBase, policy: Policy, steps: int, rng: Random, compiler: "Compiler | None" = None) -> Rollout:
    """Start the first episodes. `rng` has one row per seed."""
    env.guard.deferred = True
    if not isinstance(env, GameEnv):
        if policy.repeats > 1:
            raise UserError("This algorithm plays each episode several times, which only a marl.Game allows.")
        if compiler and compiler.recorder:
            compiler.leave_eager("rollout", "only the steps of a marl.Game can be recorded as a CUDA graph")
        return CollectorRollout(env, policy, steps, rng)
    return CompiledRollout(env, policy, steps, rng, compiler) if compiler else GameRollout(env, policy, steps, rng)


def _stored(key: Key) -> str:
    """The name in a checkpoint of what the policy carries from step to step."""
    return dotted(key).removesuffix(".memory_after")


@contextlib.contextmanager
def _no_global_draws(device: torch.device) -> Iterator[None]:
    generators = global_state(device)
    yield
    if generators != global_state(device):
        raise UserError(
            "The game drew from a global generator, so its runs could be neither repeated nor resumed. "
            "Draw from `rng` instead: rng.uniform(3), rng.normal(2), rng.integers(5)."
        )


class _Storage:
    """Tensors `[env, time, ...]`, allocated at the first write."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.tensors: Data = {}

    def write(self, t: int | Tensor, row: Data) -> None:
        if not self.tensors:
            self.tensors = {key: x.new_zeros((len(x), self.steps, *x.shape[1:])) for key, x in row.items()}
            self._columns: list[list[Tensor]] = [[x[:, i] for x in self.tensors.values()] for i in range(self.steps)]
        if isinstance(t, int):
            torch._foreach_copy_(self._columns[t], [row[key] for key in self.tensors])
        else:
            for key, stored in self.tensors.items():
                stored.index_copy_(1, t, row[key].unsqueeze(1))


class GameRollout:
    """Steps a game's tensor functions into storage that is allocated once and overwritten by every batch."""

    def __init__(self, env: GameEnv, policy: Policy, steps: int, rng: Random) -> None:
        self.env, self.policy, self.steps = env, policy, steps
        env.contract.require_no_doubt()
        env.seed_stack(rng, policy.repeats)
        env.restart()
        self._lead = (policy.stack, env.batch_size[0] // policy.stack)
        self._round_length = len(env.turns) or 1
        self._memory = policy.blank_memory(self._lead)
        self._before, self._after = _Storage(steps), _Storage(steps)
        self._batch: TensorDict | None = None
        self.policy_seconds = 0.0

    def collect(self, rng: Random, acting: bool = True) -> TensorDict:
        self.begin(rng)
        return self.play(acting)

    def begin(self, rng: Random) -> None:
        """The part of `collect` that differs on the host from batch to batch."""
        self.policy.reseed(rng)

    @torch.no_grad()
    def play(self, acting: bool) -> TensorDict:
        self._play(acting)
        if self._batch is None:
            tensors = self._before.tensors | self._after.tensors
            self._batch = TensorDict(
                {k: x.unflatten(0, self._lead) for k, x in tensors.items()}, (*self._lead, self.steps)
            )
        return self._batch

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.snapshot(), "memory": {_stored(key): x.clone() for key, x in self._memory.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        self.env.restore(state["env"])
        self._memory = {key: state["memory"][_stored(key)].to(self.env.device) for key in self._memory}
        return True

    def _play(self, acting: bool) -> None:
        env, noise = self.env, self.policy.draw_noise(self.steps, self._lead[1]) if acting else []

        def noise_at(t: int) -> list[Tensor]:
            return [x[:, t] for x in noise]

        with _no_global_draws(env.device):
            seen = env.observe()
            for t in range(0, self.steps, self._round_length):
                seen, self._memory, done = self._round(env, seen, self._memory, t, noise_at, self._timed_act)
                # A CPU can look whether any episode ended. A GPU would have to wait for that.
                if env.device.type != "cpu" or done.any():
                    env.restart(done)
                    seen = env.observe()

    def _round(
        self,
        env: GameEnv,
        seen: Data,
        memory: Data,
        first: int | Tensor,
        noise_at: Callable[[Any], list[Tensor]],
        act: Callable[..., Data],
    ) -> tuple[Data, Data, Tensor]:
        """Play one step for each turn, from step `first` of the batch.

        Returns what is seen after it, the policy's memory, and where an episode has ended.
        """
        for i in range(self._round_length):
            t = first + i
            inputs = {key: x.unflatten(0, self._lead) for key, x in seen.items() if key[0] != "state"}
            noise = noise_at(t)
            turn = self.policy.turns[i] if self.policy.turns else None
            acted = act(inputs | memory, noise, turn if noise else NOBODY)
            memory = {key: acted[key] for key in memory}
            row = seen | {key: x.flatten(0, 1) for key, x in acted.items()}
            row.pop(("success",), None)
            # Stored first: an observation may be a view of a state that `step` changes in place.
            self._before.write(t, row)
            outcome = env.step_game(env.guard.admit(row))
            seen = env.observe()
            self._after.write(t, {("next", *key): x for key, x in (seen | outcome).items()})
        return seen, memory, outcome["done",][:, 0]

    def _timed_act(self, *arguments: Any) -> Data:
        start = time.perf_counter()
        acted = self.policy.act(*arguments)
        self.policy_seconds += time.perf_counter() - start
        return acted


class CompiledRollout(GameRollout):
    """Policy, game and storage as one program for a round, which takes its number and updates tensors in place.

    That cannot be timed in parts, so the policy gets the share of its time that it has in an eager round.
    """

    def __init__(self, env: GameEnv, policy: Policy, steps: int, rng: Random, compiler: "Compiler") -> None:
        super().__init__(env, policy, steps, rng)
        self._compiler, self._keys, self._parts = compiler, rng.keys.clone(), dict[bool, "Part"]()
        self._carried = Carried(env, self._memory)
        self._clock = torch.zeros(1, dtype=torch.int64, device=env.device)
        self.policy_shares: dict[bool, float] = {}
        self._rounds = steps // self._round_length

    def begin(self, rng: Random) -> None:
        super().begin(rng)
        self._keys.copy_(rng.keys)
        if not self._carried.is_held:
            self._carried.keep(self.env, self._memory)
            self._memory = dict(self._carried.memory)

    def _play(self, acting: bool) -> None:
        if acting not in self._parts:
            self._parts[acting] = self._compile(acting)
        if not self._parts[acting].is_compiled():
            return super()._play(acting)
        start = time.perf_counter()
        self._parts[acting](self._clock, watched=False)
        self.policy_seconds += self.policy_shares[acting] * (time.perf_counter() - start)

    def _compile(self, acting: bool) -> "Part":
        from marl.compile.errors import NotCompiled
        from marl.compile.journal import Journal
        from marl.compile.verifying import Trial

        trial = Trial(self._whole_episodes, by_env=True)
        play = functools.partial(self._carry_round, acting, self.policy.act)
        part = self._compiler.compile("rollout", play, [self._clock], trial, self._lead[1], self._rounds, acting=True)
        # Eager code calls these less often.
        for call, name in ((GameEnv.restart, "`reset`"), (GameEnv.observe, "`observe`, or a method like it,")):
            if part.is_compiled():
                env, _ = self._carried.copies()
                with Journal() as journal:
                    call(env)
                if journal.written:
                    self._compiler.give_up("rollout", NotCompiled(f"its {name} changes a tensor in place"))
        if part.is_compiled():
            with part.undone(), _no_global_draws(self.env.device):
                counted, start = self.policy_seconds, time.perf_counter()
                self._carry_round(acting, self._timed_act, self._clock)
                self.policy_shares[acting] = (self.policy_seconds - counted) / (time.perf_counter() - start)
                self.policy_seconds = counted
        return part

    def _carry_round(self, acting: bool, act: Callable[..., Data], clock: Tensor) -> list[Tensor]:
        env, memory = self._carried.copies()

        def noise_at(t: Tensor) -> list[Tensor]:
            return self.policy.noise_at(Random(self._keys), t, self._lead[1]) if acting else []

        first = clock * self._round_length
        _, memory, done = self._round(env, env.observe(), memory, first, noise_at, act)
        env.restart(done)
        self._carried.keep(env, memory)
        return []

    def _whole_episodes(self) -> Iterator[dict[str, Tensor]]:
        """Yield what each round writes, `[env, ...]`, until every env has been through a whole episode."""
        env, carried, stored = self._carried.state, self._carried.by_name(), self._before.tensors | self._after.tensors
        last_episode = env["episode"] + (env["t"] > 0)
        limit = self.env.game.max_steps
        for step in range(0, LONGEST_CHECK if limit is None else min(int(limit), LONGEST_CHECK), self._round_length):
            columns = slice(step % self.steps, step % self.steps + self._round_length)
            self._clock.fill_(columns.start // self._round_length)
            yield {dotted(key): x[:, columns] for key, x in stored.items()} | carried
            if (env["episode"] > last_episode).all():
                return
