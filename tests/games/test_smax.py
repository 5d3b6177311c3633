"""Each rule of SMAX in a case worked out by hand. `python -m experiments.smax_check` compares it with JaxMARL."""

import pytest
import torch

import marl
from marl.games.smax import Smax
from marl.games.smax_scenarios import LETTERS, SCENARIOS, UNITS
from marl.randomness import Random

NORTH, EAST, SOUTH, WEST, STOP, ATTACK = range(6)
MARINE_STEP = 3.15 / 2
"""How far a marine walks in the half second of a step."""
NEVER = 99.0
"""A cooldown that outlasts a test."""


class Battle:
    """Three against three, in 400 like envs. Units that are not placed are dead, and enemies wait to fire."""

    def __init__(self, allies, enemies, kinds="mmmmmm", health=None, cooldown=None, **keys):
        self.game = Smax(scenario="3m", **keys)
        self.game.prepare(torch.device("cpu"), "train")
        self.rng = Random.from_seeds(range(400))
        places = dict(enumerate(allies)) | dict(enumerate(enemies, 3))
        kind = [LETTERS.index(letter) for letter in kinds]
        whole = {i: list(UNITS.values())[kind[i]].health for i in places} | (health or {})
        waits = {3: NEVER, 4: NEVER, 5: NEVER} | (cooldown or {})
        state = {
            "kind": torch.tensor(kind),
            "position": torch.tensor([places.get(i, (1, 1)) for i in range(6)]).float(),
            "health": torch.tensor([whole.get(i, 0) for i in range(6)]).float(),
            "cooldown": torch.tensor([waits.get(i, 0) for i in range(6)]).float(),
            "action": torch.full((6,), STOP),
            "enemy_goal": torch.tensor([[16.0, 31.0]] * 3),
        }
        self.state = {name: x.expand(400, *x.shape).clone() for name, x in state.items()}

    def step(self, *actions):
        actions = torch.tensor([*actions, STOP, STOP, STOP][:3]).expand(400, 3)
        step = self.game.step(self.state, {"ally": actions}, self.rng)
        self.state = step.state
        return step.reward[0].item(), step.terminated[0].item(), self.game.success(step.state)[0].item()

    def __getitem__(self, name):
        return self.state[name][0].tolist()

    def seen_by(self, ally):
        """The features of each other unit, and its own."""
        observation = self.game.observe(self.state)["ally"][0, ally]
        return observation[:65].view(5, 13).tolist(), observation[65:].tolist()

    def legal(self, ally):
        return self.game.action_mask(self.state)["ally"][0, ally].nonzero()[:, 0].tolist()


def near(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("action", "dx", "dy"), [(NORTH, 0, 1), (EAST, 1, 0), (SOUTH, 0, -1), (WEST, -1, 0)])
def test_a_living_unit_walks_for_half_a_second_at_its_kinds_speed(action, dx, dy):
    battle = Battle([(5, 5), (5, 15)], [(28, 20)], kinds="mMmmmm")
    battle.step(action, action, action)
    assert battle["position"][0] == near([5 + dx * MARINE_STEP, 5 + dy * MARINE_STEP])
    assert battle["position"][1] == near([5 + dx * 1.125, 15 + dy * 1.125])
    assert battle["position"][2] == [1, 1]


@pytest.mark.parametrize(("deadly", "health"), [(True, 0), (False, 45)])
def test_a_wall_stops_a_unit_and_by_default_kills_it(deadly, health):
    battle = Battle([(1, 5), (5, 31)], [(28, 20)], walls_cause_death=deadly)
    battle.step(WEST, NORTH)
    assert (battle["position"][:2], battle["health"][:2]) == ([[0, 5], [5, 32]], [health, health])


def test_living_units_that_overlap_are_pushed_apart_until_they_touch():
    # A marine and a stalker touch at a distance of 1. The third is dead, and lies on them.
    battle = Battle([(5, 5), (5.5, 5), (5, 5.1)], [(28, 20)], kinds="msmmmm", health={2: 0})
    battle.step()
    assert [x for place in battle["position"][:3] for x in place] == near([4.75, 5, 5.75, 5, 5, 5.1])


def test_shots_add_up_and_pay_the_share_of_the_enemies_health_that_they_take():
    battle = Battle([(10, 10), (10, 12)], [(14, 10), (28, 28)], kinds="msmhmm")
    assert battle.step(ATTACK, ATTACK) == (near((9 + 13) / 80 / 3), False, False)
    assert battle["health"][3:] == [58, 45, 0]


def test_a_weapon_fires_again_only_after_its_cooldown():
    # A stalker waits 1.87 s, less 1/16 s or plus 2/16 s. That ends in the fourth or the fifth step.
    battle, healths = Battle([(10, 10)], [(14, 10)], kinds="smmmmm"), []
    battle.step(ATTACK)
    left = battle.state["cooldown"][:, 0] + 7 / 16
    assert [left.min().item(), left.max().item()] == pytest.approx([1.87 - 1 / 16, 1.87 + 2 / 16], abs=0.005)
    for _ in range(4):
        battle.step(ATTACK)
        healths.append(set(battle.state["health"][:, 3].tolist()))
    assert healths == [{32}, {32}, {32, 19}, {19}]


def test_a_shot_is_not_fired_at_a_target_that_has_died_in_the_meantime():
    battle = Battle([(10, 10), (10, 12)], [(14, 10), (28, 28)], health={3: 4}, cooldown={1: 0.1})
    assert battle.step(ATTACK, ATTACK)[0] == near(4 / 45 / 3)
    assert (battle["health"][3], battle["cooldown"][1]) == (0, near(0.1 - 0.5))


@pytest.mark.parametrize(("cooldown", "health"), [(0, 36), (0.1, 45)])
def test_a_target_can_get_out_of_range_before_the_weapon_is_ready(cooldown, health):
    battle = Battle([(10, 10)], [(14.9, 10)], cooldown={3: cooldown})
    battle.step(WEST)
    assert battle["health"][0] == health


def test_a_dead_unit_does_not_fire():
    battle = Battle([(10, 10), (5, 25)], [(14, 10)], health={0: 0})
    assert battle.step(ATTACK)[0] == 0


@pytest.mark.parametrize(
    ("ally", "enemy", "outcome"),
    [(10, 9, (0.2 / 3 + 1, True, True)), (9, 10, (0.2 / 3, True, False)), (9, 9, (0.2 / 3, True, False))],
    ids=["win", "loss", "draw"],
)
def test_a_battle_ends_with_either_teams_last_unit_and_only_a_win_pays_the_bonus(ally, enemy, outcome):
    battle = Battle([(10, 10)], [(14, 10)], health={0: ally, 3: enemy}, cooldown={3: 0})
    assert battle.step(ATTACK) == near(outcome)
    left = {name: x[0].item() for name, x in battle.game.metrics(battle.state).items()}
    assert left == {"allies_left": ally > 9, "enemies_left": enemy > 9}


def test_an_enemy_that_sees_no_living_ally_walks_to_its_goal():
    battle = Battle([(6, 10), (16, 8)], [(16, 10), (28, 28)], health={1: 0})
    battle.step()
    assert battle["action"][3:5] == [NORTH, WEST]


def test_an_enemy_chases_any_ally_in_its_sight_alike():
    battle = Battle([(9, 10), (16, 2), (26, 10)], [(16, 10)])
    battle.step()
    assert (battle.state["action"][:, 3].bincount() / 400).tolist() == pytest.approx([0, 0, 0.5, 0.5], abs=0.07)


def test_an_enemy_attacks_the_closest_ally_and_keeps_to_it_while_it_is_in_range():
    battle, actions = Battle([(12, 10), (16, 13.5)], [(16, 10)]), []
    for moves in ((STOP, STOP), (EAST, STOP), (STOP, NORTH), (STOP, STOP)):
        battle.step(*moves)
        actions.append(battle["action"][3])
    assert actions == [ATTACK + 1] * 3 + [ATTACK + 2]  # Enemies count the allies backwards.


def test_with_random_attacks_an_enemy_picks_any_ally_in_range():
    battle = Battle([(12, 10), (16, 11), (23, 10)], [(16, 10)], cooldown={3: 0}, attack_mode="random")
    battle.step()
    assert (battle.state["health"][:, :3] == 36).float().mean(0).tolist() == pytest.approx([0.5, 0.5, 0], abs=0.07)


@pytest.mark.parametrize("sees_actions", [True, False])
def test_an_agent_sees_itself_and_the_living_units_in_its_sight(sees_actions):
    battle = Battle(
        [(11, 12), (8, 16), (9, 16)],
        [(14, 16), (17.9, 16), (18.1, 16)],
        kinds="msmZmm",
        health={1: 40, 2: 0, 3: 30},
        cooldown={0: -3, 1: 0.935, 3: 0.43},
        see_enemy_actions=sees_actions,
    )
    battle.state["action"][:] = torch.tensor([SOUTH, STOP, STOP, ATTACK + 1, WEST, WEST])
    (ally, dead, zealot, marine, far), own = battle.seen_by(1)
    assert own == near([0.25, 0.25, 0.5, 0.5, 0, 0, 1, 0, 0, 0])
    assert ally == near([1, 0.3, -0.4, 0, -1, 0, 0, 1, 0, 0, 0, 0, 0])
    assert zealot == near([0.2, 0.6, 0, 0, 0, 6 / 7 * sees_actions, 0.5, 0, 0, 0, 1, 0, 0])
    assert marine[:5] == near([1, 0.99, 0, -1 * sees_actions, 0])
    assert dead == far == [0] * 13
    assert battle.seen_by(2) == ([[0] * 13] * 5, [0] * 10)


def test_only_living_enemies_in_range_can_be_attacked_and_a_dead_agent_is_inactive():
    battle = Battle([(10, 10), (12, 10), (13, 10)], [(14.9, 10), (10, 15.1), (11, 11)], "mZmmmm", health={2: 0, 5: 0})
    assert [battle.legal(ally) for ally in range(3)] == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4], [STOP]]
    assert battle.game.active(battle.state)["ally"][0].tolist() == [True, True, False]


def test_a_short_sight_limits_what_allies_see_and_attack_but_not_the_enemies():
    battle = Battle([(10, 10)], [(12, 10), (10, 14), (2, 10)], sight=3)
    assert [unit[:2] for unit in battle.seen_by(0)[0][2:]] == [near([1, 2 / 3]), [0, 0], [0, 0]]
    assert battle.legal(0)[ATTACK:] == [ATTACK]
    battle.step()
    assert battle["action"][3:] == [ATTACK + 2, ATTACK + 2, EAST]


def test_the_critic_sees_every_living_unit():
    battle = Battle([(3, 4)], [(30, 29)], kinds="Mmmhmz", health={3: 20}, cooldown={0: -2, 3: 0.5})
    ally, enemy = [1, 3, 4, -2, 0, 1, 0, 0, 0, 0], [0.25, 30, 29, 0.5, 0, 0, 0, 0, 0, 1]
    teams, kinds = [0, 0, 0, 1, 1, 1], [1, 0, 0, 5, 0, 4]
    assert battle.game.global_state(battle.state)[0].tolist() == ally + [0] * 20 + enemy + [0] * 20 + teams + kinds


def started(scenario, num_envs):
    env = marl.make_env("smax", num_envs, scenario=scenario)
    env.reset()
    return env.state


def test_a_fixed_battle_starts_in_the_west_and_the_east_and_enemies_head_for_the_opposite_point():
    state = started("3s_vs_5z", 500)
    assert state["health"].unique(dim=0).tolist() == [[160] * 3 + [150] * 5]
    assert state["position"].mean(0).flatten().tolist() == pytest.approx([8, 16] * 3 + [24, 16] * 5, abs=0.2)
    assert state["position"].std(0).flatten().tolist() == pytest.approx([4 / 12**0.5] * 16, abs=0.15)
    torch.testing.assert_close(state["enemy_goal"], 32 - state["position"][:, 3:])


def test_a_random_battle_has_like_teams_that_mirror_or_surround_each_other():
    state = started("smacv2_5_units", 2000)
    assert state["kind"][:, :5].equal(state["kind"][:, 5:])
    assert (state["kind"].flatten().bincount() / 20_000).tolist() == pytest.approx([1 / 6] * 6, abs=0.015)
    allies, enemies = (state["position"] - 16).split(5, 1)
    mirrored = (allies * torch.tensor([-1, 1]) - enemies).abs().amax((1, 2)) < 1e-3
    further = allies.norm(dim=-1).mean(1) > enemies.norm(dim=-1).mean(1)
    shares = [x.float().mean().item() for x in (mirrored, ~mirrored & further, ~mirrored & ~further)]
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.03)
    outside = allies[~mirrored & further]
    assert (outside[..., 0].abs() - outside[..., 1].abs()).abs().quantile(0.99) < 4.5  # Near the diagonals.


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_keeps_to_its_specs(scenario):
    env = marl.make_env("smax", 2, scenario=scenario, max_steps=2)
    assert env.rollout(3)["next", "truncated"][0, :, 0].tolist() == [False, True]


def test_an_unknown_scenario_is_refused_with_the_choices():
    with pytest.raises(marl.UserError, match=r"scenario should be one of 3m, .*smacv2_20_units, got 'corridor'"):
        marl.make_env("smax", scenario="corridor")


def test_allies_are_drawn_blue_and_enemies_red():
    battle = Battle([(10, 10)], [(14, 10)])
    battle.game.draw({name: x[0] for name, x in battle.state.items()}, canvas := marl.Canvas())
    # The view is from 7 to 17, so a unit's centre is 80 pixels from the middle. Its letter is there.
    assert [canvas.picture().getpixel((x, 210)) for x in (120, 280)] == [(0x35, 0x72, 0xD4), (0xD6, 0x45, 0x45)]


@pytest.mark.slow
def test_the_checks_pass():
    marl.check(Smax(scenario="smacv2_5_units", max_steps=10))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"channel": {"vocab_size": 3}}, {"model": "tarmac"}], ids=["channel", "team model"])
def test_agents_can_talk_in_a_stack(brief, keys):
    runs = brief("smax", seeds=[0, 1], **keys, **{"task.scenario": "3m", "task.max_steps": 12})
    assert [run.summary["status"] for run in runs] == ["finished"] * 2
    assert marl.evaluate(marl.load(runs[0]), intervene="mute", episodes=4)["episodes"] == 4


@pytest.mark.slow
def test_compiled_mappo_learns_to_win():
    keys = {"frames": 150_000, "eval.episodes": 50}
    run = marl.train("smax", "mappo", model="gru", compile=True, device="cpu", progress=False, **keys)
    assert run.summary["eval"]["success"] > 0.2  # Random play wins none.
