"""The warehouse, against the rware package and against cases worked out by hand."""

import collections
import itertools

import numpy as np
import pytest
import torch

import marl
from marl.games.warehouse import BLOCKS, FORWARD, HEADINGS, LEFT, LOAD, REQUESTED, RIGHT, SHELF, WAIT, Warehouse
from marl.randomness import Random

NORTH, SOUTH, WEST, EAST = range(4)
RULES = {
    *("drives", "turns", "meets the edge", "drives under a shelf", "meets a shelf", "follows", "follows a load"),
    *("would swap", "meets one who stays", "yields to a longer queue", "ties", "goes round in a ring"),
    *("lifts", "finds nothing to lift", "lowers", "cannot lower", "delivers", "brings another shelf", "two deliver"),
}


def prepared(**keys):
    game = Warehouse(**keys)
    game.prepare(torch.device("cpu"), "train")
    return game


def registered(game):
    """The env of that name in the rware package."""
    rware, gymnasium = pytest.importorskip("rware"), pytest.importorskip("gymnasium")
    name = f"rware-{game.size}-{game.n_agents}ag-{game.difficulty}-v2".replace("-normal", "")
    reward = rware.RewardType.GLOBAL if game.shared_reward else rware.RewardType.INDIVIDUAL
    return rware.warehouse.Warehouse(
        **gymnasium.spec(name).kwargs | {"sensor_range": game.sight, "reward_type": reward}
    )


def state_of(theirs):
    shelves = np.zeros(theirs.grid_size, np.uint8)
    for shelf in theirs.shelfs:
        shelves[shelf.y, shelf.x] = REQUESTED if shelf in theirs.request_queue else SHELF
    return {
        "position": torch.tensor([[int(robot.y * theirs.grid_size[1] + robot.x) for robot in theirs.agents]]),
        "heading": torch.tensor([[robot.dir.value for robot in theirs.agents]]),
        "loaded": torch.tensor([[robot.carrying_shelf is not None for robot in theirs.agents]]),
        "shelves": torch.tensor(shelves).view(1, -1),
        "deliveries": torch.tensor([0]),
    }


def crowd_at_the_goals(theirs, rng):
    """Put the robots close together, some with a load, since random play from the start would hardly ever deliver."""
    height, width = theirs.grid_size
    cells = list(itertools.product(range(width // 2 - 3, width // 2 + 2), range(height - 3, height)))
    loads = list(dict.fromkeys([*theirs.request_queue[:4], *theirs.shelfs[:3]]))
    for robot, i in zip(theirs.agents, rng.permutation(len(cells)), strict=False):
        robot.x, robot.y = cells[i]
        if theirs.highways[robot.y, robot.x] and loads and rng.random() < 0.6:
            robot.carrying_shelf = loads.pop(rng.integers(len(loads)))
            robot.carrying_shelf.x, robot.carrying_shelf.y = cells[i]
    if len(theirs.agents) >= 8 and rng.random() < 0.5:
        for robot, (x, y), heading in zip(
            theirs.agents[-4:], ((0, 0), (1, 0), (1, 1), (0, 1)), (3, 1, 2, 0), strict=True
        ):
            if not robot.carrying_shelf:
                robot.x, robot.y, robot.dir = x, y, type(robot.dir)(heading)
    theirs._recalc_grid()


def rules_in(game, before, actions, after, rewards):
    """Name the rules that came into play in one of rware's steps."""
    cells, ends, loaded = before["position"][0].tolist(), after["position"][0].tolist(), before["loaded"][0].tolist()
    shelves, ahead = before["shelves"][0], game.ahead[before["position"][0], before["heading"][0]].tolist()
    wanted = [own if action == FORWARD else None for own, action in zip(ahead, actions, strict=True)]
    moves = {start: end for start, end in zip(cells, ends, strict=True) if start != end}
    for i, (cell, target) in enumerate(zip(cells, wanted, strict=True)):
        other, moved, lifts = cells.index(target) if target in cells else None, cell in moves, actions[i] == LOAD
        found = {
            "drives": moved,
            "turns": after["heading"][0, i] != before["heading"][0, i],
            "meets the edge": target == -1,
            "drives under a shelf": moved and not loaded[i] and shelves[target],
            "meets a shelf": loaded[i] and target not in (None, -1) and shelves[target] and other is None,
            "follows": moved and other is not None,
            "follows a load": moved and loaded[i] and other is not None and loaded[other],
            "would swap": other is not None and wanted[other] == cell,
            "meets one who stays": other is not None and wanted[other] is None,
            "yields to a longer queue": not moved
            and any(b == target and a in moves.values() for a, b in moves.items()),
            "goes round in a ring": moves.get(moves.get(moves.get(moves.get(cell)))) == cell,
            "lifts": lifts and not loaded[i] and after["loaded"][0, i],
            "finds nothing to lift": lifts and not loaded[i] and not after["loaded"][0, i],
            "lowers": lifts and loaded[i] and not after["loaded"][0, i],
            "cannot lower": lifts and loaded[i] and after["loaded"][0, i],
            "delivers": rewards[i] and ends[i] in game.goals,
            "brings another shelf": moved and loaded[i] and ends[i] in game.goals and not rewards[i],
            "two deliver": np.count_nonzero(rewards) == 2 and not game.shared_reward,
        }
        yield from (rule for rule, happened in found.items() if happened)


def compare(keys, episodes, steps, reached):
    """Take rware's random steps from its states, with its choice of each new request."""
    game, rng = prepared(**keys), np.random.default_rng(0)
    theirs = registered(game)
    for episode in range(episodes):
        seen, _ = theirs.reset(seed=episode)
        np.testing.assert_array_equal(game.observe(state_of(theirs))["robot"][0], seen)
        crowd_at_the_goals(theirs, rng)
        for _ in range(steps):
            before, actions = state_of(theirs), rng.choice(5, game.n_agents, p=[0.05, 0.6, 0.1, 0.1, 0.15])
            drawn, generator = [], theirs.np_random
            theirs.np_random = Requests(generator, drawn)
            seen, rewards, *_ = theirs.step(actions)
            theirs.np_random, after = generator, state_of(theirs)
            step = step_as_theirs(
                game, before, actions, after, [shelf.y * game.width + shelf.x for shelf in drawn], reached
            )
            for name in ("position", "heading", "loaded", "shelves"):
                assert torch.equal(step.state[name], after[name]), name
            assert step.reward["robot"].reshape(-1).expand(game.n_agents).tolist() == rewards
            assert step.state["deliveries"].item() == len(drawn)
            np.testing.assert_array_equal(game.observe(step.state)["robot"][0], seen)
            reached.update(rules_in(game, before, actions, after, rewards))


class Requests:
    """Stands in for rware's generator, and notes the shelves that it picks."""

    def __init__(self, generator, drawn):
        self.generator, self.drawn = generator, drawn

    def choice(self, shelves):
        self.drawn.append(shelves[self.generator.integers(len(shelves))])
        return self.drawn[-1]


def step_as_theirs(game, before, actions, after, requests, reached):
    """Take our step. If other robots move than in rware, let those that moved there have the lower numbers."""

    def step(ranks):
        left, goals = list(requests), iter(game.goals)
        game.robots = ranks
        game._next_request = lambda shelves, _: torch.tensor(
            [[left.pop(0) if shelves[0, next(goals)] == REQUESTED else 0]]
        )
        return game.step(before, {"robot": torch.tensor(actions)[None]}, Random.from_seeds([0]))

    game.robots = numbers = torch.arange(game.n_agents)
    if torch.equal(game._drive(before, torch.tensor(actions)[None] == FORWARD), after["position"]):
        return step(numbers)
    reached["ties"] += 1
    return step((after["position"] == before["position"])[0].long().argsort(stable=True).argsort())


@pytest.mark.slow
def test_the_game_matches_rware_step_for_step_on_every_rule():
    reached = collections.Counter()
    compare({"n_agents": 10}, 150, 8, reached)
    compare({"n_agents": 6, "size": "small", "difficulty": "easy", "sight": 2, "shared_reward": True}, 20, 10, reached)
    assert reached.keys() == RULES, reached


@pytest.mark.parametrize(("size", "difficulty"), list(zip(BLOCKS, ("normal", "easy", "hard", "hard"), strict=True)))
def test_each_size_starts_and_steps_as_in_rware(size, difficulty):
    keys = {"size": size, "difficulty": difficulty, "n_agents": 5}
    compare(keys, 2, 10, collections.Counter())
    theirs, game = registered(Warehouse(**keys)), prepared(**keys)
    theirs.reset(seed=0)
    ours, expected = game.reset(Random.from_seeds(range(50)))["shelves"], state_of(theirs)["shelves"]
    assert ((ours > 0) == (expected > 0)).all()
    assert ((ours == REQUESTED).sum(1) == (expected == REQUESTED).sum()).all()
    assert game.max_steps == theirs.max_steps


def placed(game, *robots, envs=1):
    """A state with robots at (row, column, heading)."""
    state = game.reset(Random.from_seeds([0] * envs))
    state["position"] = torch.tensor([[row * game.width + column for row, column, _ in robots]] * envs)
    return state | {"heading": torch.tensor([[heading for *_, heading in robots]] * envs)}


def test_a_robot_fetches_a_requested_shelf_is_paid_once_and_puts_it_back():
    game, rng = prepared(n_agents=1), Random.from_seeds([0])
    state = placed(game, (8, 2, EAST))
    state["shelves"] = state["shelves"].clamp_max(SHELF).index_fill(1, torch.tensor(82), REQUESTED)
    there = [LOAD, FORWARD, LOAD, FORWARD, RIGHT, FORWARD, FORWARD]  # The second LOAD is in an aisle.
    back = [WAIT, LEFT, LEFT, FORWARD, FORWARD, FORWARD, LEFT, FORWARD, FORWARD, LEFT, FORWARD, RIGHT, FORWARD, LOAD]
    rewards = []
    for action in there + back:
        step = game.step(state, {"robot": torch.tensor([[action]])}, rng)
        state, rewards = step.state, [*rewards, step.reward["robot"].item()]
    assert rewards == [0] * 6 + [1] + [0] * 14
    assert (state["position"].item(), state["loaded"].item()) == (82, False)  # The shelf at 72 has blocked it once.
    assert torch.equal(state["shelves"][0] > 0, ~game.aisle)


@pytest.mark.parametrize(
    ("robots", "moved"),
    [
        ([(0, 0, EAST), (0, 1, WEST)], [0, 0]),
        ([(0, 0, EAST), (0, 1, NORTH)], [0, 0]),
        ([(0, 0, EAST), (0, 2, WEST)], [1, 0]),
        ([(0, 0, EAST), (0, 2, WEST), (0, 3, WEST)], [0, 1, 1]),
        ([(0, 2, WEST), (0, 0, EAST), (0, 1, SOUTH), (1, 1, WEST), (1, 0, NORTH)], [0, 1, 1, 1, 1]),
    ],
)
def test_a_ring_moves_before_the_longest_queue_and_that_before_the_first(robots, moved):
    game = prepared(n_agents=len(robots))
    step = game.step(placed(game, *robots), {"robot": torch.full((1, len(robots)), FORWARD)}, Random.from_seeds([0]))
    expected = [
        (r + HEADINGS[h][0] * m) * 10 + c + HEADINGS[h][1] * m for (r, c, h), m in zip(robots, moved, strict=True)
    ]
    assert step.state["position"][0].tolist() == expected


def test_any_shelf_that_is_not_requested_is_equally_likely_to_be_next():
    game = prepared(n_agents=4)
    shelves = placed(game, envs=5_600)["shelves"]
    counts = game._next_request(shelves, Random.from_seeds(range(5_600)))[:, 0].bincount(minlength=110)
    assert torch.equal(counts > 0, shelves[0] == SHELF)
    assert (counts[counts > 0] - 200).abs().max() < 55  # Four standard deviations.


@pytest.mark.parametrize(("n_agents", "difficulty", "requests"), [(1, "hard", 0), (16, "easy", 32)])
def test_a_warehouse_with_no_request_or_no_other_shelf_is_refused(n_agents, difficulty, requests):
    with pytest.raises(marl.UserError, match=f"there are {requests} requests, but there must be 1 to 31"):
        Warehouse(n_agents=n_agents, difficulty=difficulty)
