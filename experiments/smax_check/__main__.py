"""Checks `task=smax` step by step against JaxMARL 0.2.0, over random legal play.

    python -m experiments.smax_check VENV/bin/python

From each of JaxMARL's states, marl takes a step with the same actions and random numbers. The units, the enemies'
actions, rewards, endings, observations, masks and the critic's state must agree. Starts are compared as distributions.
The exit status is 1 if anything differs, or if the play did not reach every rule.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scipy.stats import ks_2samp

from marl.games.smax import FIRST_ATTACK, STOP, Smax
from marl.games.smax_scenarios import SCENARIOS, SIDE, UNITS
from marl.randomness import Random

SETTINGS = [{"scenario": name} for name in SCENARIOS] + [
    {"scenario": "5m_vs_6m", "see_enemy_actions": False, "attack_mode": "random"},
    {"scenario": "smacv2_5_units", "walls_cause_death": False},
    {"scenario": "3m", "health": 0.1},  # Every shot kills, so that some battles are draws.
]
TOLERANCE = 1e-4
NUDGE, NUDGES, MOST_NUDGED = 2e-6, 500, 0.002
"""Rounding decides whether a unit at the very edge of a range is in it, and a crowd amplifies it. So a step that
differs is tried again with positions that are moved by up to NUDGE, about their last bit. At most the share MOST_NUDGED
of a setting's steps may need that."""


class Replay:
    """Stands in for a `Random`, and gives these uniform numbers in turn."""

    def __init__(self, *draws):
        self.draws = iter(draws)

    def uniform(self, *shape, low=0.0, high=1.0):
        return next(self.draws).view(-1, *shape) * (high - low) + low


def steps_of(game, recorded):
    """Return each step up to its episode's end, as what was before and after it, `[row, ...]`."""
    played = {name: x for name, x in recorded.items() if not name.startswith("start")}
    done, attack = played["done"], played["attack"].long()
    move = (played["heading"][..., None, :] - game.moves).norm(dim=-1).argmin(-1)
    played["action"], played["kind"] = torch.where(attack > 0, attack, move), played["kind"].long()
    played["enemy_goal"] = (SIDE - played["position"][0, :, game.enemies]).expand(len(done), -1, -1, -1)
    played["step"] = torch.arange(1, len(done) + 1)[:, None].expand_as(done)
    running = (done.cumsum(0) - done.long() == 0)[:-1]
    return tuple({name: x[times][running] for name, x in played.items()} for times in (slice(-1), slice(1, None)))


def differences(game, before, after, nudge=0.0):
    """Return by name whether each row differs."""

    def state_of(theirs):
        state = {name: theirs[name] for name in ("kind", "position", "health", "cooldown", "action", "enemy_goal")}
        return state | {"position": state["position"] + nudge * (2 * torch.rand_like(state["position"]) - 1)}

    aim = [before["aim"]] if game.attack_mode == "random" else []
    rng = Replay(before["chase"], *aim, before["jitter"])
    step, alive = game.step(state_of(before), {"ally": before["chosen"].long()}, rng), before["health"] > 0
    pairs = {name: (step.state[name], after[name]) for name in ("position", "health", "cooldown")}
    pairs["action"] = step.state["action"] * alive, after["action"] * alive
    pairs["reward"] = step.reward[:, None], before["reward"]
    pairs["ending"] = step.terminated | (before["step"] == game.max_steps), before["done"]
    pairs["win"] = game.success(step.state), before["done"] & (before["reward"][:, 0] > 1)
    for when, theirs in (("before", before), ("after", after)):
        state = state_of(theirs)
        pairs[f"observation {when}"] = game.observe(state)["ally"], theirs["observation"]
        pairs[f"mask {when}"] = game.action_mask(state)["ally"], theirs["mask"]
        pairs[f"state {when}"] = game.global_state(state), theirs["state"]
    close = {name: (ours.float() - theirs.float()).abs() <= TOLERANCE for name, (ours, theirs) in pairs.items()}
    return {name: ~x.reshape(len(x), -1).all(1) for name, x in close.items()}


def compare_steps(game, before, after):
    """Return how many steps needed a nudge, and the faults."""
    found = differences(game, before, after)
    rows, faults = torch.stack(list(found.values())).any(0).nonzero()[:, 0].tolist(), []
    if len(rows) > max(2, MOST_NUDGED * len(before["done"])):
        return 0, [f"{name} differs in {int(x.sum())} steps" for name, x in found.items() if x.any()]
    for row in rows:
        copies = [{name: x[[row] * NUDGES] for name, x in side.items()} for side in (before, after)]
        again = differences(game, *copies, NUDGE)
        faults += [f"{name} differs in row {row}" for name, x in again.items() if found[name][row] and x.all()]
    return len(rows), faults


def compare_starts(game, recorded):
    def statistics(position, kind):
        pairs = [(0, 1), (0, game.n_allies), (-2, -1)]
        numbers = {f"distance of units {i} and {j}": (position[:, i] - position[:, j]).norm(dim=-1) for i, j in pairs}
        # Many units just touch, and rounding would tell those equal distances apart.
        numbers = {name: (x * 1024).round() for name, x in numbers.items()}
        numbers |= {f"{'xy'[axis]} of unit {i}": position[:, i, axis] for i in (0, -1) for axis in (0, 1)}
        numbers |= {f"kind of unit {i}": x for i, x in enumerate(kind.T)}
        return numbers | {"like opponents": (kind[:, : game.n_allies].sum(1) == kind[:, game.enemies].sum(1)).int()}

    state = game.reset(Random.from_seeds(range(len(recorded["start_kind"]))))
    ours = statistics(state["position"], state["kind"])
    theirs = statistics(recorded["start_position"], recorded["start_kind"].long())
    unlike = [name for name in ours if ks_2samp(ours[name], theirs[name], method="asymp").pvalue < 1e-5]
    return [f"at the start, the {name} has another distribution" for name in unlike]


def rules_reached(game, before, after):
    """Count, from JaxMARL's record alone, how often each rule applied."""
    allies, enemies = game.allies, game.enemies
    alive, survives, action = before["health"] > 0, after["health"] > 0, after["action"]
    at_wall = ((after["position"] <= 0) | (after["position"] >= SIDE)).any(-1)
    attacks, fired = alive & (action >= FIRST_ATTACK), after["cooldown"] > before["cooldown"] - 0.49
    moved = (after["position"] != before["position"]).any(-1)
    some_ally, some_enemy = survives[:, allies].any(1), survives[:, enemies].any(1)
    unit = {name: torch.tensor([getattr(own, name) for own in UNITS.values()]) for name in ("sight", "damage")}
    distance = (before["position"][:, enemies, None] - before["position"][:, None, allies]).norm(dim=-1)
    distance = distance.masked_fill(~alive[:, None, allies], torch.inf)
    sees = distance.amin(-1) < unit["sight"][before["kind"][:, enemies]]
    walks = (alive & ~attacks)[:, enemies]
    spares_closest = attacks[:, enemies] & (action[:, enemies] != STOP + game.n_allies - distance.argmin(-1))
    same_action = (action == before["action"])[:, enemies]
    others = before["observation"][:, 0, : 13 * (alive.shape[1] - 1) : 13]
    rules = {
        "a win": ~some_enemy & some_ally,
        "a loss": some_enemy & ~some_ally,
        "a draw": ~some_enemy & ~some_ally,
        "the time limit": before["done"] & some_enemy & some_ally,
        "an ally is shot dead": (alive & ~survives & ~at_wall)[:, allies],
        "an enemy is shot dead": (alive & ~survives & ~at_wall)[:, enemies],
        "an ally dies at a wall": (alive & ~survives & at_wall)[:, allies],
        "an enemy dies at a wall": (alive & ~survives & at_wall)[:, enemies],
        "a wall only stops a unit": survives & at_wall & (not game.walls_cause_death),
        "a standing unit is pushed": alive & (action >= STOP) & moved,
        "a weapon is still cooling down": attacks & ~fired & (after["cooldown"] > 0),
        "a target dies or gets away before the shot": attacks & survives & ~fired & (after["cooldown"] < -1 / 16),
        "several shots hit one unit": survives & (before["health"] - after["health"] > unit["damage"].max()),
        "an enemy marches to its goal": walks & ~sees,
        "an enemy chases an ally": walks & sees,
        "an enemy keeps a target that is not the closest": spares_closest & same_action,
        "an enemy picks a random target": spares_closest & ~same_action & (game.attack_mode == "random"),
        "a living unit is out of sight": (others == 0) & alive[:, 1:] & alive[:, :1],
        "an enemy's action is hidden": (others[:, -1] > 0) & attacks[:, -1] & (not game.see_enemy_actions),
        "an attack is masked by range": ~before["mask"][:, 0, FIRST_ATTACK:] & alive[:, enemies] & alive[:, :1],
        "a dead agent is paid": ~alive[:, allies] & (before["reward"] > 0),
    }
    rules |= {f"a {name} fires": fired & (before["kind"] == i) for i, name in enumerate(UNITS)}
    return {name: int(x.sum()) for name, x in rules.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="of a venv with jaxmarl 0.2.0")
    parser.add_argument("--records", type=Path, help="a folder that keeps JaxMARL's play, to check against it again")
    options, reached, failed = parser.parse_args(), Counter(), False
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.records or Path(temporary)
        if not (folder / f"{len(SETTINGS) - 1}.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            recorder = Path(__file__).with_name("record.py")
            environment = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # It compiles sooner.
            subprocess.run([options.python, recorder, folder, json.dumps(SETTINGS)], env=environment, check=True)
        for i, setting in enumerate(SETTINGS):
            recorded = {name: torch.from_numpy(x) for name, x in np.load(folder / f"{i}.npz").items()}
            game = Smax(**{key: value for key, value in setting.items() if key != "health"})
            game.prepare(torch.device("cpu"), "train")
            before, after = steps_of(game, recorded)
            nudged, faults = compare_steps(game, before, after)
            faults += compare_starts(game, recorded)
            reached.update(rules_reached(game, before, after) | {"steps": len(before["done"]), "nudged": nudged})
            print(f"{setting}: {len(before['done']):,} steps, {'; '.join(faults) or 'all agree'}", flush=True)
            failed |= bool(faults)
    print(f"{reached.pop('steps'):,} steps, of which {reached.pop('nudged')} agree only after a nudge. Rules reached:")
    print(*(f"{count:9,} {name}" for name, count in reached.items()), sep="\n")
    return int(failed or not all(reached.values()))


if __name__ == "__main__":
    sys.exit(main())
