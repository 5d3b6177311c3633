"""Games that declare their symmetries, and other-play on them (Hu et al. 2020)."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Categorical

from marl.envs.game import Agents, ByGroup, Game, Specs, Split, State, Step
from marl.envs.wrappers import Wrapper
from marl.errors import UserError
from marl.randomness import Random
from marl.specs.contract import Link
from marl.specs.spaces import Key, dotted, nest, unnest


class SymmetricGame(Game):
    """A game with things that can change names without changing the game, such as the colours of cards.

    Write `symmetry`, and `relabel_observation`, `restore_action` or both. Masks and answers follow from those. With
    `relabel_state` too, `marl check` tests that the symmetries are real.
    """

    other_play: bool = False
    """Whether each agent knows the things by names of its own, drawn for each episode. The test is never relabelled."""

    def symmetry(self, rng: Random) -> Tensor:
        """Draw one symmetry for each row of `rng`, each equally likely, in any form: `rng.permutation(3)`, say."""
        raise NotImplementedError

    def relabel_observation(self, group: str, observation: Any, symmetry: Tensor) -> Any:
        """Return a group's observations in each agent's names. Both arguments are `[env, agent, ...]`."""
        return observation

    def restore_action(self, group: str, action: Any, symmetry: Tensor) -> Any:
        """Return in the game's names the actions that agents chose in theirs. Both are `[env, agent, ...]`."""
        return action

    def relabel_state(self, state: State, symmetry: Tensor) -> State:
        """Return the state as an agent with `symmetry[env, ...]` would name it. Only `marl check` calls this."""
        raise NotImplementedError


def declares(game: SymmetricGame, method: str) -> bool:
    """Whether a game has written one of the methods of `SymmetricGame`."""
    return getattr(type(game), method) is not getattr(SymmetricGame, method)


class OtherPlay(Wrapper):
    """Each agent sees and acts through a symmetry of its own, so a convention that depends on names does not pay."""

    def prepare(self, device: torch.device, split: Split) -> None:
        super().prepare(device, split)
        game = self.inner
        self._relabels_actions = declares(game, "restore_action")
        if not (declares(game, "symmetry") and (self._relabels_actions or declares(game, "relabel_observation"))):
            raise UserError(
                f"task.other_play needs the symmetries of {type(game).__name__}. Write its `symmetry`, and "
                "`relabel_observation`, `restore_action` or both."
            )
        self._groups = game.specs()
        self._actions = unnest({name: group.action for name, group in self._groups.items()}, ())

    def specs(self) -> Mapping[str, Agents]:
        return self._groups

    def reset(self, rng: Random) -> State:
        state = dict(self.inner.reset(rng))
        for name, group in self._groups.items():
            drawn = self.inner.symmetry(rng.fork("symmetry", name).split(group.n))
            state[state_key(name)] = drawn.unflatten(0, (len(rng), group.n))
        return state

    def step(self, state: State, actions: ByGroup, rng: Random) -> Step:
        symmetries = {state_key(name): state[state_key(name)] for name in self._groups}
        restored = {name: self.inner.restore_action(name, x, state[state_key(name)]) for name, x in actions.items()}
        step = self.inner.step(state, restored, rng)
        return Step({**step.state, **symmetries}, step.reward, step.terminated)

    def observe(self, state: State) -> ByGroup:
        seen = self.inner.observe(state)
        return {name: self.inner.relabel_observation(name, x, state[state_key(name)]) for name, x in seen.items()}

    def action_mask(self, state: State) -> ByGroup:
        masks = self.inner.action_mask(state)
        if not self._relabels_actions:
            return masks
        relabelled = {}
        for key, mask in unnest(masks, ()).items():
            relabelled[key] = mask.gather(-1, self._values_in_game(key, state).view_as(mask))
        return nest(relabelled)

    def answers(self, state: State) -> ByGroup:
        answers = self.inner.answers(state)
        if not self._relabels_actions:
            return answers
        relabelled = {}
        for key, answer in unnest(answers, ()).items():
            matches = self._values_in_game(key, state).view(*answer.shape, -1) == answer.unsqueeze(-1)
            relabelled[key] = torch.where(answer >= 0, matches.float().argmax(-1), answer)
        return nest(relabelled)

    def links(self) -> Sequence[Link]:
        return [dataclasses.replace(link, relabelled=True) for link in self.inner.links()]

    def heard_from(self, state: State) -> ByGroup:
        return self.inner.heard_from(state)

    def global_spec(self) -> Specs | None:
        """The game's state cannot tell a critic what a relabelled action means, so the observations are added."""
        spec = self.inner.global_spec()
        if spec is None or not self._relabels_actions:
            return spec
        seen = {name: {str(i): group.observation for i in range(group.n)} for name, group in self._groups.items()}
        return {"own": spec, "seen": seen}

    def global_state(self, state: State) -> Any:
        if not self._relabels_actions:
            return self.inner.global_state(state)
        seen = unnest(self.observe(state), ())
        by_agent = {(key[0], str(i), *key[1:]): x[:, i] for key, x in seen.items() for i in range(x.shape[1])}
        return {"own": self.inner.global_state(state), "seen": nest(by_agent)}

    def _values_in_game(self, key: Key, state: State) -> Tensor:
        """Return the game's name for each value of a discrete action, `[env, agent, ..., value]`."""
        name, spec, symmetry = key[0], self._actions[key], state[state_key(key[0])]
        if type(spec) is not Categorical:
            raise UserError(
                f"Other-play relabels the mask or answer of {dotted((name, 'action', *key[1:]))} only if that action "
                f"is a Categorical, and it is a {type(spec).__name__}."
            )
        envs, agents, n = *symmetry.shape[:2], spec.space.n
        trials = {
            other: torch.zeros(envs * n, agents, *x.shape, dtype=x.dtype, device=symmetry.device)
            for other, x in self._actions.items()
            if other[0] == name
        }
        values = torch.arange(envs * n, device=symmetry.device) % n
        trials[key] = trials[key] + values.view(-1, 1, *[1] * len(spec.shape)).to(spec.dtype)
        repeated = symmetry.unsqueeze(1).expand(envs, n, *symmetry.shape[1:]).flatten(0, 1)
        restored = unnest(self.inner.restore_action(name, nest(trials)[name], repeated), (name,))[key]
        return restored.unflatten(0, (envs, n)).movedim(1, -1).long().contiguous()


def state_key(group: str) -> str:
    """Name the entry of the state that holds a group's symmetries, `[env, agent, ...]`."""
    return f"_symmetry/{group}"


def with_other_play(game: Game, split: Split) -> Game:
    """Return the game as it is played on this split: relabelled if it asks for other-play, but never in the test."""
    if isinstance(game, OtherPlay):
        return game
    if isinstance(game, Wrapper):
        inner = with_other_play(game.inner, split)
        if inner is not game.inner:
            game = copy.copy(game)
            game.inner = inner
        return game
    if isinstance(game, SymmetricGame) and game.other_play and split != "test":
        return OtherPlay(inner=game)
    return game
