"""Forms of PettingZoo and Gymnasium envs that `test_own_loops.py` does not draw, and those that are refused."""

import functools
import random
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces, wrappers
from mpe2 import simple_spread_v4
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import conversions

import marl
from marl.envs.adapters.portable.masks import MaskReader
from marl.envs.tasks import open_env
from tests.support.plain_envs import Leavers
from tests.support.shortcuts import assert_identical_runs

TWO = spaces.Discrete(2)
PAIR = spaces.Tuple([TWO, TWO])


class Scripted(gymnasium.Env):
    """`seen`, `reward` and `info` are functions of the step. An episode is terminated after `length` steps."""

    def __init__(self, sees=TWO, does=TWO, seen=lambda t: 0, reward=lambda t: 1, info=lambda t: {}, length=3):
        self.observation_space, self.action_space = sees, does
        self.seen, self.reward, self.info, self.length = seen, reward, info, length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen(0), self.info(0)

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        return self.seen(self.t), self.reward(self.t), self.t == self.length, False, self.info(self.t)


def scripted(keys=None, **script):
    return marl.Gymnasium(env=lambda: Scripted(**script), **keys or {})


def leavers(**changes):
    return marl.PettingZoo(env=type("Changed", (Leavers,), changes))


def opened(task, num_envs=1):
    return open_env(task, num_envs, torch.device("cpu"))


def legal(action, mask):
    read = MaskReader("a", TWO, action).read(mask, acting=True)
    return {".".join(key): [row.nonzero()[0].tolist() for row in rows] for key, rows in read.items()}


@pytest.mark.parametrize(
    ("action", "mask", "expected"),
    [
        (spaces.MultiDiscrete([2, 3]), np.array([[0, 1, 1], [1, 0, 1]]), {"": [[1], [0, 2]]}),
        (spaces.MultiDiscrete([2, 3], start=[5, 5]), ([0, 0], [0, 1, 0]), {"": [[0], [1]]}),
        (spaces.Box(0, 2, (1,), int), [0, 1, 1], {"": [[1, 2]]}),
        (spaces.Discrete(4), np.eye(2), {"": [[0, 3]]}),
        (spaces.Tuple([TWO, spaces.Box(0, 1), spaces.Discrete(3)]), [0, 1, 1, 0, 0], {"0": [[1]], "2": [[0]]}),
        (spaces.Dict(go=TWO, force=spaces.Box(0, 1)), np.array([0, 1]), {"go": [[1]]}),
        (spaces.Dict(go=TWO, say=TWO), {"say": [True, False]}, {"say": [[0]]}),
    ],
)
def test_a_mask_is_read(action, mask, expected):
    assert legal(action, mask) == expected


@pytest.mark.parametrize(
    ("action", "mask"),
    [
        (spaces.Discrete(3), [0, 1, 2]),
        (spaces.Discrete(3), np.array([0, -np.inf, 0])),
        (spaces.Discrete(3), [1, 1]),
        (spaces.Discrete(3), {"go": [1, 1, 1]}),
        (spaces.MultiDiscrete([2, 3]), ([1, 1, 0], [0, 1])),
        (spaces.MultiDiscrete([3, 3]), np.ones((3, 2))),
        (spaces.MultiBinary(2), np.array([True, False])),
        (spaces.Box(0, 1), [1]),
        (spaces.Dict(say=TWO, go=TWO), [1, 0, 0, 1]),
        (spaces.Dict(go=TWO), {"og": [1, 0]}),
        (PAIR, ([1, 0],)),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(action, mask):
    with pytest.raises(marl.UserError, match=r"a\.action_mask.* must be"):
        legal(action, mask)


@pytest.mark.parametrize(
    "script",
    [
        {"seen": lambda t: {"observation": 0, "action_mask": [0, 1]}},
        {"info": lambda t: {"action_masks": [0, 1]} if t else {}},
        {
            "sees": spaces.Dict(own=spaces.Dict(x=TWO, action_mask=spaces.MultiBinary(2))),
            "seen": lambda t: {"own": {"x": 0, "action_mask": [0, 1]}},
        },
    ],
)
def test_a_mask_is_found_and_is_no_input(script):
    env = opened(scripted(**script))
    assert env.rollout(2)["agent", "action_mask"][0, 1].tolist() == [[False, True]]
    assert len(env.contract.groups[0].observations) == 1


def with_method():
    return type("WithMethod", (Scripted,), {"valid_action_mask": lambda self: [0, 1]})()


@pytest.mark.parametrize(
    ("name", "build"),
    [
        (
            "allowed",
            lambda: Scripted(
                spaces.Dict(x=TWO, allowed=spaces.MultiBinary(2)), seen=lambda t: {"x": 0, "allowed": [0, 1]}
            ),
        ),
        ("avail_actions", lambda: Scripted(info=lambda t: {"avail_actions": np.array([0.0, 1.0])})),
        ("valid_action_mask", with_method),
    ],
)
def test_a_mask_under_another_name_needs_its_key(brief, name, build):
    with pytest.raises(marl.UserError, match=rf"set task\.mask={name}\. "):
        brief(build)
    env = marl.make_env(marl.Gymnasium(env=build, mask=name))
    assert env.reset()["agent", "action_mask"].tolist() == [[[False, True]]]
    assert len(env.contract.groups[0].observations) == 1
    assert not marl.make_env(marl.Gymnasium(env=build, mask=False)).contract.groups[0].actions[0].mask
    with pytest.raises(marl.UserError, match="names no entry"):
        marl.make_env(marl.Gymnasium(env=build, mask="legal"))


def test_an_entry_that_only_sounds_like_a_mask_is_an_observation():
    sees = spaces.Dict(available_cash=spaces.Box(0, 9, (2,)), legal_age=TWO, mask=spaces.MultiBinary(3))
    task = scripted(sees=sees, seen=lambda t: {"available_cash": [t, 1], "legal_age": 1, "mask": [1, 0, 1]})
    assert len(marl.make_env(task).contract.groups[0].observations) == 3


@pytest.mark.slow
def test_a_run_that_began_in_spite_of_a_doubt_is_evaluated_and_resumed_as_it_was(brief, monkeypatch):
    task = scripted(sees=PAIR, does=PAIR, seen=lambda t: (0, 1), info=lambda t: {"legal_moves": [0]})
    with monkeypatch.context() as patch:
        patch.setattr("marl.specs.contract.Contract.require_no_doubt", lambda _: None)
        whole, half = brief(task), brief(task, frames=32)
    assert marl.evaluate(marl.load(half)) == half.summary["eval"]
    assert marl.resume(half, frames=64).metrics == whole.metrics


def with_vector():
    return Scripted(spaces.Box(0, 1, (1,)), seen=lambda t: np.zeros(1))


def growing():
    env = Scripted(info=lambda t: setattr(env, "action_space", spaces.Discrete(2 + t)) or {})
    return env


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (scripted(sees=spaces.Dict(goal=spaces.Text(5))), "agent.observation.goal is a Text space"),
        (scripted(sees=spaces.Sequence(TWO)), "Sequence space"),
        (scripted(sees=spaces.Graph(TWO, None)), "Graph space"),
        (scripted(does=spaces.OneOf([TWO, TWO])), "agent.action is a OneOf space"),
        (scripted(does=spaces.Box(0, np.inf, (1,), int)), "an integer with no finite bounds"),
        (scripted(reward=lambda t: np.ones(2)), "must be one number"),
        (scripted({"multi_agent": True}), "needs both spaces"),
        (scripted(sees=spaces.Dict(x=TWO), seen=lambda t: {}), "lacks x"),
        (marl.Gymnasium(env=growing), "change during play"),
        (marl.Gymnasium(env=lambda: wrappers.NormalizeObservation(with_vector())), "NormalizeObservation fits"),
        (marl.Gymnasium(env=lambda: wrappers.TimeLimit(wrappers.NormalizeReward(Scripted()), 9)), "NormalizeReward"),
        (marl.Gymnasium(env=lambda: gymnasium.vector.SyncVectorEnv([Scripted])), "is a vector env"),
        (marl.Gymnasium(env=functools.cache(Scripted)), "the same env at every call"),
        (leavers(possible_agents=[]), "no possible_agents"),
        (leavers(action_masks=lambda self: {}), r"no rule for action_masks\(\)"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_when_the_env_is_opened(task, message):
    with pytest.raises(marl.UserError, match=message):
        opened(task, 2).reset()


def test_with_one_reward_a_key_must_say_whether_the_entries_of_the_spaces_are_agents(brief):
    script = {"sees": PAIR, "does": PAIR, "seen": lambda t: (0, 1), "reward": lambda t: 5}
    for use in (brief, marl.check, marl.make_env):
        with pytest.raises(marl.UserError, match=r"task\.multi_agent=true"):
            use(scripted(**script))
    assert not list(Path().glob("run*"))
    assert marl.make_env(scripted({"multi_agent": False}, **script)).contract.n_agents == 1
    after = opened(scripted({"multi_agent": True}, **script)).rollout(1)["next", "agent"]
    assert after["reward"].flatten().tolist() == [5, 5] and after["observation"].flatten().tolist() == [0, 1]


def test_spaces_in_plain_lists_are_those_of_several_agents():
    class Listed(Scripted):
        def step(self, action):
            return [1, 0], [2, 3], [True, True], False, [{"laps": 1}, {"laps": 4}]

    env = opened(marl.Gymnasium(env=lambda: Listed([TWO, TWO], [TWO, TWO], lambda t: [0, 0])))
    step = env.step(env.rand_action(env.reset()))
    assert step["next", "agent", "reward"].flatten().tolist() == [2, 3] and env.metrics(step)["laps"] == 2.5


@pytest.mark.parametrize("ends", [False, True])
def test_max_steps_truncates_unless_the_env_terminates_then(ends):
    env = opened(scripted({"max_steps": 2}, length=2 if ends else None))
    after = env.rollout(9)["next"]
    assert after["truncated"].flatten().tolist() == [False, not ends] and after["terminated"].any() == ends
    assert "task.max_steps" not in env.contract.describe()


def test_an_env_that_never_ends_is_remarked_on():
    assert "set task.max_steps" in opened(scripted(length=None)).contract.describe()


def test_success_on_the_last_step_is_found_or_else_asked_for(capsys):
    def at_end(keys, length):
        env = opened(scripted(keys, length=length, info=lambda t: {"is_success": True} if t == length else {}))
        return env.rollout(length)["next"].get("success", torch.zeros(0)).flatten().tolist()

    assert at_end({}, 3) == at_end({"success": True}, 3) == [0, 0, 1] and at_end({"success": False}, 3) == []
    assert not capsys.readouterr().err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marl.envs.adapters.portable.survey.MAX_STEPS", 1)
        assert at_end({}, 3) == [] and "set task.success=true" in capsys.readouterr().err


def test_an_agent_that_left_keeps_its_success():
    def step(self, actions):
        *rest, infos = Leavers.step(self, {agent: agent == "rich_0" for agent in actions})
        return *rest, infos | {agent: {"is_success": True} for agent in infos if agent == "rich_0"}

    assert opened(leavers(step=step)).rollout(9)["next", "success"][0, -1].item() == 0.5


def test_a_state_that_raises_is_left_out_with_a_note():
    contract = opened(leavers(state=lambda self: np.ones(1) * (1 / (self.t - 1)))).contract
    assert not contract.state and "ZeroDivisionError" in contract.describe()


def test_a_state_that_raises_only_later_names_the_key_that_turns_it_off(monkeypatch):
    monkeypatch.setattr("marl.envs.adapters.portable.survey.MAX_STEPS", 0)
    task = leavers(state=lambda self: np.ones(1) * (1 / (self.t - 1)))
    with pytest.raises(marl.UserError, match=r"task\.state=false"):
        opened(task).rollout(1)
    assert "state" not in opened(marl.PettingZoo(env=task.env, state=False)).rollout(1)


def test_an_agent_that_waits_only_later_stops_just_the_learners_that_would_misvalue_it(brief, monkeypatch):
    def step(self, actions):
        self.t += 1
        return dict.fromkeys(self.agents[: 1 + self.t % 2], 1), {}, {}, {}, {}

    monkeypatch.setattr("marl.envs.adapters.portable.survey.MAX_STEPS", 0)
    env = leavers(step=step).env
    with pytest.raises(marl.UserError, match=r"task\.waits=true"):
        brief(marl.PettingZoo(env=env, max_steps=4), "iql")
    assert "update/loss_waiting" in brief(marl.PettingZoo(env=env, max_steps=4, waits=True), "iql").metrics[0]
    assert brief(marl.PettingZoo(env=env, max_steps=4)).summary["status"] == "finished"


def test_rllibs_key_for_all_agents_ends_the_episode():
    task = leavers(
        step=lambda self, actions: (dict.fromkeys(actions, 1), {}, {"__all__": False}, {"__all__": True}, {})
    )
    assert opened(task).rollout(9)["next", "truncated"].flatten().tolist() == [True]


def test_an_integer_with_no_bound_is_read_as_a_count():
    for high, dtype in ((np.inf, np.int16), (2**31 - 1, np.int32), (np.inf, np.int64)):
        env = opened(scripted(sees=spaces.Box(0, high, (1,), dtype), seen=lambda t: [7]))
        (leaf, _), *_ = marl.make_policy(env).actors[0].encoder.leaves
        assert leaf(env.reset()["agent", "observation"]).item() == 7


def drawing():
    offset = np.random.rand()
    return Scripted(spaces.Box(0, 2, (3,)), seen=lambda t: [np.random.rand() + offset, random.random(), torch.rand(())])


def test_each_env_has_global_generators_of_its_own():
    def seen(workers):
        env = opened(marl.Gymnasium(env=drawing, workers=workers), 3)
        before = np.random.get_state()[1].tolist(), random.getstate()
        steps = env.rollout(2)["agent", "observation"]
        assert before == (np.random.get_state()[1].tolist(), random.getstate())
        env.close()
        return steps

    assert len((alone := seen(0)).unique()) == 18 and torch.equal(alone, seen(2))


@pytest.mark.slow
def test_an_env_that_draws_from_the_global_generators_resumes_exactly(brief):
    task = marl.Gymnasium(env=drawing)
    assert_identical_runs(brief(task, frames=128), marl.resume(brief(task), frames=128))


@pytest.mark.parametrize("convert", [lambda env: env, conversions.turn_based_aec_to_parallel])
def test_a_function_that_builds_a_pettingzoo_env_is_a_task(convert):
    game = marl.make_env(lambda: convert(tictactoe_v3.env())).rollout(2)
    assert game["player", "active"].tolist() == [[[True, False], [False, True]]]


@pytest.mark.slow
def test_such_a_function_trains_with_its_own_keys(brief):
    assert brief(simple_spread_v4.parallel_env, **{"task.max_cycles": 3}).summary["eval"]["length"] == 3
    assert brief(Scripted).summary["eval"]["return"] == 3


def test_a_parallel_env_pays_the_same_when_converted_to_turns():
    def rewards(build):
        env = opened(marl.PettingZoo(env=build))
        steps = env.rollout(9, lambda td: td.update(env.full_action_spec.zero()))
        return steps["next", "poor", "reward"].flatten().tolist()

    assert rewards(Leavers) == [1] * 4 and rewards(lambda: conversions.parallel_to_aec(Leavers())) == [0, 1] * 4


@pytest.mark.skipif(not hasattr(pettingzoo, "make"), reason="this PettingZoo has no registry")
def test_an_id_of_pettingzoos_registry_is_a_task():
    assert opened(marl.PettingZoo(env="classic/tictactoe-v3")).contract.waits
    contract = opened(marl.PettingZoo(env="mpe/simple_spread_v4", options={"N": 2})).contract
    assert contract.n_agents == 2 and not contract.waits
    with pytest.raises(marl.UserError, match="Did you mean 'classic/tictactoe-v3'"):
        opened(marl.PettingZoo(env="classic/tictacto-v3"))


class Remembers(Scripted):
    """It shows how many episodes it has played, and reports its time limit as termination."""

    def __init__(self):
        steps = []
        super().__init__(spaces.Box(0, np.inf, ()), seen=lambda t: steps.append(t) or steps.count(0), length=12)


@pytest.mark.slow
def test_only_in_a_registered_env_may_an_episode_depend_on_the_one_before(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Remembers-v0", gymnasium.envs.registration.EnvSpec("Remembers-v0", Remembers)
    )
    report = marl.check(marl.Gymnasium(env="Remembers-v0"))
    assert "ok      a time limit" in report and "depends on the one before it" in report
    with pytest.raises(marl.UserError, match="failed  a seed"):
        marl.check(marl.Gymnasium(env=Remembers))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "maddpg", "masac"])
def test_an_unbounded_action_reaches_a_value_outside_the_unit_range(algo):
    class Aim(Scripted):
        def step(self, action):
            return 0, -float(np.square(action - [-2, 3]).sum()), True, False, {}

    task = marl.Gymnasium(env=lambda: Aim(does=spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf] * 2))))
    keys = {"algo.steps": 8, "algo.lr": 1e-2, "eval.episodes": 1} | (
        {} if algo == "mappo" else {"algo.warmup_frames": 0}
    )
    # The untrained action, [0, 1], scores -8.
    assert marl.train(task, algo, frames=2_000, num_envs=8, **keys).summary["eval"]["return"] > -0.5


@pytest.mark.slow
def test_stacked_frames_and_open_bounds_are_exported(brief):
    does = spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.inf, 1]))
    frames = spaces.Box(0, 255, (2, 6, 6, 3), np.uint8)
    run = brief(scripted(sees=frames, does=does, seen=lambda t: np.random.randint(256, size=frames.shape)))
    for format in ("onnx", "unity"):
        assert marl.export_policy(run, format, format=format)["agent"]["verified"]["difference"] < 1e-5
