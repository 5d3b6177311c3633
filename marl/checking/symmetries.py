"""Check that what a game declares as its symmetries leaves its rules as they are."""

from typing import Any

import torch
from torch import Tensor

from marl.checking.probe import envs_to_check
from marl.envs.game import Game, State, Step
from marl.envs.game_env import GameEnv
from marl.envs.random_play import act_at_random
from marl.envs.symmetry import OtherPlay, SymmetricGame, declares, state_key
from marl.errors import UserError
from marl.randomness import Random
from marl.specs.spaces import Data, dotted, nest, unnest

STEPS = 200
REDRAWS = 32
"""A step that comes out the same with so many other random numbers is taken to be without chance."""


def check_symmetries(game: SymmetricGame, device: torch.device) -> str | None:
    """Play at random with one symmetry for all agents, and compare each step with that of the relabelled state.

    Raises `UserError` at the first difference, and returns a warning if the game cannot be checked.
    """
    if not declares(game, "relabel_state"):
        return f"Not checked, since {type(game).__name__} has no `relabel_state`."
    envs = envs_to_check(game)
    env = GameEnv(OtherPlay(inner=game), envs, device)
    relabelled: Any = env.game
    plain, rng = relabelled.inner, Random.from_seeds(range(envs), device)
    for t in range(STEPS):
        symmetry = plain.symmetry(rng.fork("symmetry", t))
        for name, group in plain.specs().items():
            env.state[state_key(name)] = symmetry.unsqueeze(1).expand(envs, group.n, *symmetry.shape[1:])
        twin = plain.relabel_state(_copied(env.state), symmetry)
        _require_same(_differences(_views(relabelled, env.state), _views(plain, twin)), t)
        chosen = act_at_random(env.contract, env.as_tensordict(env.observe()), rng.fork("actions", t))
        actions = {action.space.key: chosen[action.space.env_key] for _, action in env.contract.actions()}
        _require_same(_step_differences(relabelled, env.state, symmetry, actions, rng.fork("step", t)), t)
        env.restart(env.step_game(actions)["done",][:, 0])
    return None


def _views(game: Game, state: State) -> Data:
    """Return what the agents get. The mask of an agent who waits is only a placeholder, and is left out."""
    active, views = game.active(state), unnest(game.observe(state), ("observation",))
    for key, mask in unnest(game.action_mask(state), ("action_mask",)).items():
        if key[1] in active:
            mask = mask & active[key[1]].view(*mask.shape[:2], *[1] * (mask.ndim - 2))
        views[key] = mask
    return views | unnest(active, ("active",)) | unnest(game.answers(state), ("answers",))


def _step_differences(relabelled: OtherPlay, state: State, symmetry: Tensor, actions: Data, rng: Random) -> Data:
    """Compare stepping and then relabelling with the reverse. An outcome that depends on chance may differ."""
    plain, by_group = relabelled.inner, nest({(key[0], *key[2:]): x for key, x in actions.items()})

    def both_orders(draw: int) -> tuple[Data, Data]:
        first = relabelled.step(_copied(state), by_group, rng.fork(draw))
        second = plain.step(plain.relabel_state(_copied(state), symmetry), by_group, rng.fork(draw))
        return _outcome(first, plain.relabel_state(first.state, symmetry)), _outcome(second, second.state)

    outcomes = both_orders(0)
    differences = _differences(*outcomes)
    for draw in range(1, REDRAWS + 1):
        if not any(envs.any() for envs in differences.values()):
            break
        for before, again in zip(outcomes, both_orders(draw), strict=True):
            by_chance = _differences(before, again)
            differences = {key: envs & ~by_chance[key] for key, envs in differences.items()}
    return differences


def _outcome(step: Step, state: State) -> Data:
    outcome = unnest({name: x for name, x in state.items() if not name.startswith(state_key(""))}, ("next state",))
    outcome |= unnest(step.reward, ("reward",))
    if isinstance(step.terminated, Tensor):
        outcome["terminated",] = step.terminated
    return outcome


def _differences(ours: Data, theirs: Data) -> Data:
    """Return for each entry the envs in which it differs."""
    return {
        key: ~torch.isclose(x.float(), theirs[key].float(), atol=1e-5).reshape(len(x), -1).all(1)
        for key, x in ours.items()
    }


def _require_same(differences: Data, t: int) -> None:
    for key, envs in differences.items():
        if envs.any():
            raise UserError(
                f"Relabelling changes the game: at step {t}, {dotted(key)} of env {int(envs.nonzero()[0])} is not that "
                "of the relabelled state. Either the rules tell these things apart, or `relabel_observation`, "
                "`restore_action` and `relabel_state` disagree, as when one needs the inverse of a permutation."
            )


def _copied(state: State) -> dict[str, Tensor]:
    return {name: x.clone() for name, x in state.items()}
