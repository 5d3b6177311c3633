"""The traffic junction, predator-prey and levers, on cases worked out from their rules."""

import itertools

import pytest
import torch

import marl
from marl.games.levers import Levers
from marl.games.predator_prey import PredatorPrey
from marl.games.traffic_junction import TrafficJunction, routes


def prepared(game, envs=1):
    game.prepare(torch.device("cpu"), "train")
    rng = marl.Random.from_seeds(range(envs))
    return game, dict(game.reset(rng)), rng


def junction(cars, **keys):
    """`cars` are (route, progress, age). Route 0 goes down, route 1 to the right, and they cross at progress 3."""
    game, state, rng = prepared(TrafficJunction(**{"arrival_rate": 0.0} | keys))
    columns = zip(*cars, *[(0, 0, 0)] * (game.n_agents - len(cars)), strict=True)
    state |= {name: torch.tensor([x]) for name, x in zip(("route", "progress", "age"), columns, strict=True)}
    state["present"] = torch.arange(game.n_agents)[None] < len(cars)
    return game, state, lambda state, *brakes: game.step(state, {"car": torch.tensor([brakes])}, rng)


def test_cars_on_one_cell_pay_ten_and_drive_on():
    game, state, step = junction([(0, 2, 2), (1, 2, 4), (1, 0, 0)])
    crash = step(state, 0, 0, 0, 0, 0)
    assert crash.reward["car"][0].tolist() == pytest.approx([-10.03, -10.05, -0.01, 0, 0])
    assert game.observe(crash.state)["car"]["cars"][0, :, 0].tolist() == [2, 2, 1, 0, 0]
    after = step(crash.state, 0, 0, 0, 0, 0).state
    assert game.observe(after)["car"]["position"][0, :3].tolist() == [[4, 3], [3, 4], [3, 2]]
    assert not game.success(after) and game.metrics(after)["collisions"] == 2


def test_braking_gives_way_but_the_car_behind_must_brake_too():
    game, state, step = junction([(0, 2, 2), (1, 2, 2), (1, 1, 1)])
    waited = step(state, 0, 1, 1, 0, 0)
    assert game.success(waited.state) and waited.reward["car"][0, :3].tolist() == pytest.approx([-0.03, -0.03, -0.02])
    assert game.observe(waited.state)["car"]["braked"][0].tolist() == [0, 1, 1, 0, 0]
    assert (step(state, 0, 1, 0, 0, 0).reward["car"][0] < -10).tolist() == [False, True, True, False, False]


def test_a_car_leaves_at_the_end_of_its_route_and_pays_no_more():
    game, state, step = junction([(0, 6, 9), (1, 6, 9)])
    after = step(state, 0, 1, 0, 0, 0)
    assert game.active(after.state)["car"][0].tolist() == [False, True, False, False, False]
    assert after.reward["car"][0, :2].tolist() == pytest.approx([0, -0.1]) and game.metrics(after.state)["passed"] == 1


@pytest.mark.parametrize(("agent", "paid"), [("car", 0), ("slot", -10)])
def test_a_leaving_car_does_not_pay_for_the_crash_of_the_next_in_its_slot(agent, paid):
    game, state, step = junction([(1, 6, 6), (0, 0, 3)], n_agents=2, arrival_rate=1.0, agent=agent)
    after = step(state, 0, 1)
    assert after.reward["car"][0].tolist() == pytest.approx([paid, -10.04])
    assert game.metrics(after.state)["collisions"] == 2


def test_a_slot_is_vacated_unless_its_car_stays():
    game, state, step = junction([(0, 6, 6), (1, 6, 6), (1, 0, 0)], n_agents=3, arrival_rate=1.0)
    after = step(state, 0, 1, 0).state
    assert after["present"].all() and game.vacated(after)["car"][0].tolist() == [True, False, False]


def test_the_first_entry_gets_the_last_free_place():
    _, state, step = junction([(1, 4, 4)], n_agents=2, arrival_rate=1.0)
    after = step(state, 0, 0).state
    assert [after[name][0].tolist() for name in ("route", "progress", "age")] == [[1, 0], [5, 0], [5, 0]]


def test_cars_arrive_at_the_rate_on_every_route_and_in_any_place():
    game, state, rng = prepared(TrafficJunction(difficulty="medium"), 4_000)
    after = game.step(state, {"car": state["braked"]}, rng).state
    assert after["present"].float().mean(0).tolist() == pytest.approx([4 * 0.2 / 10] * 10, abs=0.015)
    assert (after["route"][after["present"]].bincount() / 4_000).tolist() == pytest.approx([0.2 / 3] * 12, abs=0.015)


def test_vision_shows_the_cars_on_the_cells_around():
    game, state, _ = junction([(0, 2, 0), (1, 2, 0), (1, 3, 0), (0, 0, 0)], vision=1)
    assert game.observe(state)["car"]["cars"][0, 0].view(3, 3).tolist() == [[0, 0, 0], [0, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize(("difficulty", "entries", "each", "size"), [("medium", 4, 3, 14), ("hard", 8, 7, 18)])
def test_routes_lead_to_different_exits_and_never_against_a_lane(difficulty, entries, each, size):
    found = routes(difficulty)
    assert [len({path[-1] for path in own}) for own in found] == [each] * entries
    moves = {pair for own in found for path in own for pair in itertools.pairwise(path)}
    assert all(abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1 and (b, a) not in moves for a, b in moves)
    assert all({0, size - 1} & set(path[-1]) for own in found for path in own)


def test_from_the_top_a_car_drives_on_the_right():
    assert [path[-1] for path in routes("medium")[0]] == [(13, 6), (6, 0), (7, 13)]


def hunt(mode, *moves):
    game, state, rng = prepared(PredatorPrey(mode=mode, vision=1))
    state |= {"position": torch.tensor([[[0, 0], [1, 2], [2, 1]]]), "prey": torch.tensor([[[2, 2]]])}
    for move in moves:
        state = (step := game.step(state, {"predator": torch.tensor([move])}, rng)).state
    return game, step


@pytest.mark.parametrize(("mode", "share"), [("mixed", 0), ("cooperative", 0.1), ("competitive", 0.025)])
def test_predators_stay_on_the_prey_and_share_as_the_mode_says(mode, share):
    game, step = hunt(mode, (0, 2, 1), (3, 0, 0))
    assert step.state["position"][0].tolist() == [[0, 0], [2, 2], [2, 2]]
    assert step.reward["predator"][0].tolist() == pytest.approx([-0.05, share, share])
    assert not step.terminated and not game.success(step.state)


@pytest.mark.parametrize("mode", ["mixed", "cooperative"])
def test_only_a_mixed_hunt_ends_when_all_are_there(mode):
    game, step = hunt(mode, (1, 2, 1), (1, 4, 4), (2, 4, 4), (2, 4, 4), *[(4, 4, 4)] * (mode != "mixed"))
    assert game.success(step.state) and game.metrics(step.state)["steps"] == 4
    assert bool(step.terminated) == (mode == "mixed")


def test_a_predator_sees_the_cells_around_it():
    game, step = hunt("mixed", (4, 4, 4))
    seen = game.observe(step.state)["predator"]
    assert seen["prey"][0].nonzero().tolist() == [[1, 7], [2, 5]]
    assert seen["predators"][0, 1].view(3, 3).tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0]]


def test_nobody_starts_on_another_or_on_the_prey():
    _, state, _ = prepared(PredatorPrey(size=2), 50)
    cells = torch.cat([state["position"], state["prey"]], 1) @ torch.tensor([2, 1])
    assert (cells.sort().values == torch.arange(4)).all()


def test_levers_pay_the_share_that_is_pulled():
    game, state, rng = prepared(Levers(pool=6), 3)
    step = game.step(state, {"agent": torch.tensor([[4, 2, 0, 1, 3], [1, 1, 1, 1, 1], [0, 0, 3, 3, 4]])}, rng)
    assert step.reward.tolist() == pytest.approx([1, 0.2, 0.6])
    assert all(len(set(names)) == 5 for names in game.observe(state)["agent"].tolist())


@pytest.mark.parametrize("make", [lambda: Levers(pool=4), lambda: PredatorPrey(size=2, n_agents=4)])
def test_a_game_without_room_for_its_agents_is_refused(make):
    with pytest.raises(marl.UserError, match="n_agents"):
        make()
