"""Compares `traffic_junction` and `predator_prey` with IC3Net's own envs, step by step.

    git clone https://github.com/IC3Net/IC3Net && python -m experiments.ic3net_original IC3Net

That code cannot be installed as a package, so this is no test. Both sides get the same actions, and ours gets the
original's arrivals and first places. A leaving car pays nothing in ours, where in theirs it can pay for the next one.
"""

import argparse
import importlib
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import marl
from marl.games.predator_prey import PredatorPrey
from marl.games.traffic_junction import TrafficJunction, routes

EPISODES = 20


def original(checkout: Path, module: str, name: str, **options: Any) -> Any:
    """One of the original envs. Its package is not imported, because that registers with a Gym of 2018."""
    package = sys.modules["ic3net_envs"] = types.ModuleType("ic3net_envs")
    package.__path__ = [str(checkout / "ic3net-envs/ic3net_envs")]
    env = getattr(importlib.import_module(f"ic3net_envs.{module}"), name)()
    # It inserts into what is now a tuple.
    env._all_idx = lambda index, axis: (*np.ogrid[tuple(map(slice, index.shape))], index)
    with warnings.catch_warnings(action="ignore"):
        env.multi_agent_init(argparse.Namespace(**options))
    return env


def original_junction(checkout: Path, game: TrafficJunction) -> Any:
    rates = {"add_rate_min": game.arrival_rate, "add_rate_max": game.arrival_rate, "curr_start": 0, "curr_end": 0}
    options = {"dim": {"easy": 6, "medium": 14, "hard": 18}[game.difficulty], "nagents": game.n_agents}
    options |= {"vision": game.vision, "difficulty": game.difficulty, "vocab_type": "bool"}
    return original(checkout, "traffic_junction_env", "TrafficJunctionEnv", **options, **rates)


def compare_junction(checkout: Path, difficulty: str, vision: int) -> int:
    """Returns the number of steps compared."""
    game, rng = TrafficJunction(difficulty=difficulty, vision=vision), marl.Random.from_seeds([0])
    game.prepare(torch.device("cpu"), "test")
    theirs = original_junction(checkout, game)
    paths = [path for own in routes(difficulty) for path in own]
    numbers = [paths.index(list(map(tuple, np.array(path).tolist()))) for own in theirs.routes for path in own]
    assert sorted(numbers) == list(range(len(paths)))

    def arrivals(free: Tensor, rng: marl.Random) -> tuple[Tensor, Tensor]:
        enters = free & torch.tensor(theirs.alive_mask > 0)
        return enters, enters * torch.tensor([numbers[route] for route in theirs.route_id])

    game.arrivals = arrivals
    for _ in range(EPISODES):
        theirs.reset()
        state = game.reset(rng)
        for _ in range(game.max_steps):
            brakes = (np.random.rand(game.n_agents) < 0.3).astype(np.int64)
            was_present = theirs.alive_mask > 0
            seen, reward, _, _ = theirs.step(brakes)
            step = game.step(state, {"car": torch.tensor(brakes)[None]}, rng)
            state, present = step.state, theirs.alive_mask > 0
            ours = {name: x[0].numpy() for name, x in game.observe(state)["car"].items()}
            np.testing.assert_array_equal(state["present"][0], present)
            np.testing.assert_array_equal(ours["position"], theirs.car_loc)
            np.testing.assert_array_equal(ours["cars"], [view[..., theirs.CAR_CLASS].ravel() for _, _, view in seen])
            np.testing.assert_array_equal(ours["braked"], theirs.car_last_act * (theirs.wait > 0))
            left = theirs.is_completed > 0
            np.testing.assert_allclose(step.reward["car"][0], reward * ~left, atol=1e-5)
            np.testing.assert_array_equal(game.vacated(state)["car"][0].numpy() & was_present, left)
            assert game.success(state).item() == theirs.stat["success"]
    return EPISODES * game.max_steps


def compare_predators(checkout: Path, mode: str, vision: int) -> int:
    game, rng, steps = PredatorPrey(mode=mode, vision=vision, size=4), marl.Random.from_seeds([0]), 0
    game.prepare(torch.device("cpu"), "test")
    options = {"dim": 4, "vision": vision, "mode": mode, "nfriendly": 3, "nenemies": 1}
    options |= dict.fromkeys(("moving_prey", "enemy_comm", "no_stay"), False)
    theirs = original(checkout, "predator_prey_env", "PredatorPreyEnv", **options)
    for _ in range(EPISODES):
        theirs.reset()
        places = {"position": theirs.predator_loc, "prey": theirs.prey_loc}
        state = {**game.reset(rng), **{name: torch.tensor(x)[None] for name, x in places.items()}}
        for _ in range(100):
            moves = np.random.randint(5, size=3)
            seen, reward, over, _ = theirs.step(moves)
            step = game.step(state, {"predator": torch.tensor(moves)[None]}, rng)
            state, ours, steps = step.state, game.observe(step.state)["predator"], steps + 1
            np.testing.assert_array_equal(ours["position"][0], theirs.predator_loc)
            for name, kind in (("prey", theirs.PREY_CLASS), ("predators", theirs.PREDATOR_CLASS)):
                np.testing.assert_array_equal(ours[name][0], seen[..., kind].reshape(3, -1))
            np.testing.assert_allclose(step.reward["predator"][0], reward, atol=1e-6)
            assert bool(step.terminated) == over
            if over:
                break
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout
    np.random.seed(0)
    for compare, kinds in (
        (compare_junction, ("easy", "medium", "hard")),
        (compare_predators, ("mixed", "cooperative", "competitive")),
    ):
        for kind in kinds:
            print(f"{kind}: {sum(compare(checkout, kind, vision) for vision in (0, 1)):,} steps agree")


if __name__ == "__main__":
    main()
