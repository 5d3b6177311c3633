"""Compares `task=overcooked` with JaxMARL's OvercookedV2, step by step.

    python -m experiments.overcooked_jaxmarl PYTHON_WITH_JAXMARL

JaxMARL plays at random in every published layout, and in a crowded one given as text. From each of its states ours
takes the same actions, and must give the same next state, rewards, shaped rewards and layers. A newly drawn recipe is
copied. The starts must have the same range. It fails unless every rule in `events` came into play.
"""

import argparse
import collections
import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.games.overcooked import DOWN, INTERACT, LEFT, RIGHT, STAY, UP, Overcooked
from marl.games.overcooked_items import COOKED, FULL, PLATE, ingredient
from marl.games.overcooked_layouts import BUTTON, CLASSIC, COUNTER, FLOOR, PILE, PLATES, POT, SERVING, V2
from marl.randomness import Random

CROWDED = "\nWPWPWW\n0AA  1\nLAA  R\nWBWXXW\n"
PAPER = {"agent_view_size": 2} | dict.fromkeys(
    ("negative_rewards", "sample_recipe_on_delivery", "random_agent_positions"), True
)
SETTINGS: dict[str, dict[str, Any]] = {name: {"layout": name} for name in CLASSIC}
SETTINGS |= {name: {"layout": name, "indicate_successful_delivery": "test_time" in name} | PAPER for name in V2}
SETTINGS["crowded"] = {"layout": CROWDED, "op_ingredient_permutations": [0, 1]}
"""JaxMARL's arguments. Ours gets only the layout, so its defaults are compared too."""
STATE = ("position", "direction", "held", "contents", "timer", "recipe", "delivered")


def as_ours(theirs: Mapping[str, Tensor], game: Overcooked) -> dict[str, Tensor]:
    """Translate states. Their items have two bits for each kind of ingredient, after those for a plate and cooking."""
    state = dict(game.reset(Random.from_seeds(range(len(theirs["recipe"]))))) | {key: theirs[key] for key in STATE}
    for key in ("held", "contents", "recipe"):
        counts = [((state[key] >> 2 + 2 * kind) & 3) * ingredient(kind) for kind in range(game.kitchen.n_kinds)]
        state[key] = (state[key] & 3) + sum(counts)
    return state | {"direction": torch.tensor([UP, DOWN, RIGHT, LEFT])[state["direction"]]}


def require_equal(what: str, ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape or (ours != theirs).any():
        raise SystemExit(f"{what} differs from JaxMARL's.")


def require_same_layers(game: Overcooked, state: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    seen = game.observe(state)["cook"]
    if "names" in theirs:
        symmetry = (theirs["names"][:, :, None] == game.exchanges).all(-1).long().argmax(-1)
        seen = game.relabel_observation("cook", seen, symmetry)
    require_equal(f"{game.layout}: the observation", seen.movedim(2, -1), theirs["observation"])


def compare_starts(game: Overcooked, theirs: Mapping[str, Tensor]) -> None:
    state, ours = as_ours(theirs, game), game.reset(Random.from_seeds(range(len(theirs["recipe"]))))
    require_same_layers(game, state, theirs)
    for key in STATE:
        columns = [x.reshape(len(x), -1).unbind(1) for x in (ours[key], state[key])]
        for own, other in zip(*columns, strict=True):
            require_equal(f"{game.layout}: the range of the first {key}", own.unique(), other.unique())


def compare_steps(game: Overcooked, steps: Mapping[str, Tensor]) -> collections.Counter[str]:
    before = as_ours({key: x[:, :-1].flatten(0, 1) for key, x in steps.items()}, game)
    theirs = {key: x[:, 1:].flatten(0, 1) for key, x in steps.items()}
    after, rng = as_ours(theirs, game), Random.from_seeds(range(len(theirs["action"])))
    for left in (0.0, 1.0):
        game.shaping_left = left
        step: Any = game.step(before, {"cook": theirs["action"]}, rng)
        reward = step.reward["cook"].reshape(len(rng), -1).expand_as(theirs["reward"])
        require_equal(f"{game.layout}: the reward", reward, theirs["reward"] + left * theirs["shaped"])
    drawn = after["delivered"] & bool(game.new_recipes)
    state = step.state | {"recipe": torch.where(drawn, after["recipe"], step.state["recipe"])}
    for key in STATE:
        require_equal(f"{game.layout}: the next {key}", state[key], after[key])
    require_same_layers(game, state, theirs)
    return collections.Counter({rule: int(x.sum()) for rule, x in events(game, before, after, theirs).items()})


def events(game: Overcooked, before: Any, after: Any, theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Where each rule came into play, read from JaxMARL's states and rewards."""
    action, position, hand, shaped = theirs["action"], before["position"], before["held"], theirs["shaped"] > 0
    ahead = position + game.offsets[after["direction"]]
    wants, moved = (action < STAY) & (game.tiles[ahead] == FLOOR), after["position"] != position
    target, others = torch.where(wants, ahead, position), ~torch.eye(position.shape[1], dtype=torch.bool)
    behind = (target[:, :, None] == position[:, None]) & others
    contested, swaps = ((target[:, :, None] == target[:, None]) & others).any(-1), (behind & behind.mT).any(-1)
    tile, changed = torch.where(action == INTERACT, game.tiles[ahead], FLOOR), after["held"] != hand
    there, timer = before["contents"].gather(1, ahead), before["timer"].gather(1, ahead)
    fills, ladles = ((tile == POT) & changed & x for x in (hand != PLATE, hand == PLATE))
    serves, is_right = (tile == SERVING) & changed, hand == before["recipe"][:, None] + PLATE + COOKED
    return {
        "walks": moved,
        "turns to a wall": (action < STAY) & ~wants & (after["direction"] != before["direction"]),
        "wants a taken cell": wants & contested,
        "would swap": swaps,
        "follows": moved & behind.any(-1),
        "is blocked in turn": wants & ~moved & ~contested & ~swaps,
        "takes an ingredient": (tile >= PILE) & changed,
        "takes a plate": (tile == PLATES) & changed,
        "puts down": (tile == COUNTER) & changed & (hand != 0),
        "picks up": (tile == COUNTER) & changed & (hand == 0),
        "finds a counter taken": (tile == COUNTER) & (hand != 0) & (there != 0),
        "adds a right ingredient": fills & shaped,
        "adds a wrong ingredient": fills & ~shaped,
        "finds a pot full": (tile == POT) & (hand == ingredient(0)) & (there & FULL == FULL),
        "starts a pot": fills & (after["timer"].gather(1, ahead) > 0),
        "a pot finishes": (game.tiles == POT) & (before["timer"] == 1),
        "comes too early": (tile == POT) & (hand == PLATE) & (timer > 0),
        "takes a right soup": ladles & shaped,
        "takes a wrong soup": ladles & ~shaped,
        "takes a needed plate": (tile == PLATES) & shaped,
        "takes a spare plate": (tile == PLATES) & changed & ~shaped,
        "serves a right soup": serves & is_right,
        "serves a wrong soup": serves & ~is_right,
        "pays for a wrong soup": serves & (theirs["reward"] <= -20),
        "serves no soup": (tile == SERVING) & (hand != 0) & ~changed,
        "gets a new recipe": after["recipe"] != before["recipe"],
        "presses": (tile == BUTTON) & (hand == 0),
        "presses again": (tile == BUTTON) & (hand == 0) & (timer > 0),
        "presses with full hands": (tile == BUTTON) & (hand != 0),
        "a button goes out": (game.tiles == BUTTON) & (before["timer"] == 1) & (after["timer"] == 0),
        "two use one cell": changed & ((ahead[:, :, None] == ahead[:, None]) & others & changed[:, None]).any(-1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="an interpreter that has jaxmarl 0.2")
    python, reached, total = parser.parse_args().python, collections.Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        oracle = Path(__file__).with_name("overcooked_oracle.py")
        subprocess.run([python, "-P", oracle, json.dumps(SETTINGS), folder], check=True)
        for name, options in SETTINGS.items():
            game = Overcooked(layout=options["layout"], observation="grid")
            game.prepare(torch.device("cpu"), "train")
            with np.load(Path(folder, f"{name}.npz")) as file:
                saved = {
                    key: torch.from_numpy(x.astype(np.int64) if x.dtype == np.int32 else x) for key, x in file.items()
                }
            starts = {key.removeprefix("first_"): saved.pop(key) for key in list(saved) if key.startswith("first_")}
            compare_starts(game, starts)
            reached.update(compare_steps(game, saved))
            total += saved["recipe"][:, 1:].numel()
    print(f"{total:,} steps in {len(SETTINGS)} layouts agree.")
    for rule, count in reached.items():
        print(f"{count:8,}  {rule}")
    if missed := [rule for rule, count in reached.items() if not count]:
        raise SystemExit(f"These rules never came into play: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
