import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4

import marl
from tests.support.plain_envs import Dies, Leavers, MaskInInfo, Unseeded
from tests.support.shortcuts import assert_identical_runs

TIC_TAC_TOE = marl.PettingZoo(env="pettingzoo.classic.tictactoe_v3")
SPREAD = marl.PettingZoo(env=simple_spread_v4, options={"max_cycles": 3})
TURN_BASED_SPREAD = marl.PettingZoo(env=simple_spread_v4.env, options={"max_cycles": 3})


@pytest.mark.parametrize(
    ("task", "length"),
    [(SPREAD, 3), (TURN_BASED_SPREAD, 9), (marl.Gymnasium(env="Pendulum-v1", options={"max_episode_steps": 3}), 3)],
)
def test_the_time_limit_is_a_truncation_with_a_real_last_observation(task, length):
    after = marl.make_env(task).rollout(99)["next"]
    assert after["truncated"].flatten().tolist() == [False] * (length - 1) + [True]
    assert not after["terminated"].any() and not after["agent", "left"].any()
    assert after["agent", "observation"][0, -1].any() and after["agent", "active"][0, -1].any()


def test_turn_based_and_parallel_play_give_the_same_rewards():
    def returns(task):
        rollout = marl.make_env(task).rollout(99, lambda td: td.set(("agent", "action"), torch.tensor([[1, 2, 3]])))
        return rollout["next", "agent", "reward"].sum(1)

    torch.testing.assert_close(returns(SPREAD), returns(TURN_BASED_SPREAD))


def test_players_alternate_and_the_loser_hears_of_it():
    moves = iter([0, 3, 1, 4, 2])
    env = marl.make_env(TIC_TAC_TOE)
    game = env.rollout(9, lambda td: td.set(("player", "action"), torch.full((1, 2), next(moves))))[0]
    assert game["player", "active"][:, 0].tolist() == [True, False, True, False, True]
    assert game["player", "action_mask"][2, 0].tolist() == [False, True, True, False] + [True] * 5
    assert game["next", "player", "reward"][-1].flatten().tolist() == [1, -1]
    assert game["next", "terminated"][-1]


def test_the_global_state_feeds_the_critic():
    assert [space.shape for space in marl.make_env(SPREAD).contract.state] == [(54,)]


@pytest.mark.parametrize("algo", ["mappo", "maddpg", "iql"])
@pytest.mark.slow
def test_agents_learn_when_to_leave(algo):
    run = marl.train(
        marl.PettingZoo(env=Leavers),
        algo,
        frames=12_000,
        num_envs=16,
        eval={"episodes": 4},
        **{"algo.steps": 8, "algo.lr": 3e-3, "algo.gamma": 0.8},
    )
    game = marl.make_env(marl.PettingZoo(env=Leavers)).rollout(9, marl.load(run, "last"))[0]
    # 20 now beats 1 + 0.8 * 20, and 1.5 now loses to 1 + 0.8 * 1.5.
    assert game["rich", "active"].flatten().tolist() == [True, False, False, False]
    assert game["poor", "active"].all()


def test_a_mask_in_info_is_kept(brief):
    assert brief(marl.PettingZoo(env=MaskInInfo)).summary["eval"]["return"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("task", [SPREAD, TIC_TAC_TOE, marl.Gymnasium(env="CartPole-v1")])
def test_a_run_resumes_exactly(brief, task):
    assert_identical_runs(brief(task, frames=128), marl.resume(brief(task), frames=128))


def test_an_env_that_does_not_repeat_itself_resumes_with_new_episodes(brief, capsys):
    marl.resume(brief(marl.PettingZoo(env=Unseeded)), frames=128)
    assert "will differ from an unbroken one" in capsys.readouterr().err


class Curriculum(Leavers):
    """It pays more with each episode, which no observation shows."""

    level = 0

    def reset(self, seed=None, options=None):
        self.level += 1
        return super().reset()

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: x * self.level for agent, x in rewards.items()}, *rest


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_what_an_env_counts_across_episodes_survives_resuming(brief, workers):
    task = marl.PettingZoo(env=Curriculum, workers=workers)
    assert_identical_runs(brief(task, frames=128), marl.resume(brief(task), frames=128))


@pytest.mark.slow
def test_workers_change_nothing(brief):
    assert_identical_runs(brief(SPREAD), brief(SPREAD, **{"task.workers": 3}))


def test_a_dead_worker_is_an_error(brief):
    with pytest.raises(marl.UserError, match="exit code 3"):
        brief(marl.PettingZoo(env=Dies, workers=1))


class EverySpace(gymnasium.Env):
    observation_space = action_space = spaces.Dict(
        offset=spaces.Discrete(3, start=-1),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)]),
        real=spaces.Box(np.array([0.0, -2.0]), np.array([1.0, 2.0]), dtype=np.float64),
        whole=spaces.Box(1, 4, (2,), dtype=np.int32),
    )

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 1.0, True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
def test_nested_spaces_of_every_kind_pass_both_ways(brief, algo):
    task = marl.Gymnasium(env=EverySpace, multi_agent=False)
    step = marl.make_env(task, 3).rollout(1, marl.load(brief(task, algo)))
    assert (step["next", "agent", "observation"] == step["agent", "action"]).all()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("pettingzoo", {}, "task.env is required"),
        ("pettingzoo", {"env": "no_such_module"}, "Cannot import"),
        ("pettingzoo", {"env": "math"}, "neither"),
        ("gymnasium", {"env": "CartPol-v1"}, "CartPole"),
        ("gymnasium", {"env": "CartPole-v1", "options": {"gravty": 1}}, "gravty"),
    ],
)
def test_a_wrong_name_is_refused(task, options, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(task, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda seen, rewards, ended, cut, infos: (seen, {"rich0": 1.0}, ended, cut, infos), "not among its possible"),
        (lambda seen, rewards, ended, cut, infos: ({}, rewards, cut, dict.fromkeys(cut, True), infos), "no last obs"),
        (lambda seen, rewards, ended, cut, infos: (seen, rewards, ended, infos), "step must return"),
    ],
)
def test_a_gap_in_what_a_step_returns_is_not_filled_with_zeros(brief, change, message):
    broken = type("Broken", (Leavers,), {"step": lambda self, actions: change(*Leavers.step(self, actions))})
    with pytest.raises(marl.UserError, match=message):
        brief(marl.PettingZoo(env=broken))


@pytest.mark.parametrize(
    ("space", "state"),
    [(spaces.Discrete(7), 5), (spaces.Tuple([spaces.Box(0, 9, ())]), (5.0,)), (None, np.float32(5))],
)
def test_a_state_may_be_or_hold_a_single_number(brief, space, state):
    task = marl.PettingZoo(env=type("Stateful", (Leavers,), {"state": lambda self: state, "state_space": space}))
    env = marl.make_env(task, 2)
    assert env.reset()[env.contract.state[0].env_key].tolist() == [5, 5]
    assert brief(task).summary["status"] == "finished"


def test_a_state_needs_no_state_space():
    task = marl.PettingZoo(env=type("Stateful", (Leavers,), {"state": lambda self: np.zeros(3)}))
    assert [space.shape for space in marl.make_env(task).contract.state] == [(3,)]
