import pytest
import torch
from torchrl.data import Bounded, Categorical, MultiOneHot, Unbounded
from torchrl.envs import EnvBase, RewardSum, TransformedEnv
from torchrl.envs.utils import check_env_specs

import marl
from marl.algorithms.ppo import MAPPO
from tests.support import probes
from tests.support.shortcuts import collect, trainer


@pytest.mark.parametrize(
    "task",
    ["referential", "digits", "speaker_listener", "spread", "reference", "matrix"]
    + [game() for game in (probes.Masked, probes.Nested, probes.Picture, probes.Hybrid, probes.Walk)],
    ids=str,
)
def test_a_game_is_a_real_torchrl_env(task):
    env = marl.make_env(task, 4)
    assert isinstance(env, EnvBase)
    check_env_specs(env)
    assert env.rollout(7, break_when_any_done=False).batch_size == (4, 7)


def test_stock_transforms_work():
    rollout = TransformedEnv(marl.make_env(probes.Constant(max_steps=3), 2), RewardSum()).rollout(3)
    assert rollout["next", "agent", "episode_reward"][0].flatten().tolist() == [1, 2, 3]


def test_the_time_limit_truncates_and_does_not_terminate():
    after = marl.make_env(probes.Constant(max_steps=3)).rollout(9)["next"]
    assert after["truncated"].flatten().tolist() == [False, False, True]
    assert not after["terminated"].any()


def test_a_partial_reset_keeps_the_stored_next_observation():
    class Jump(marl.Game):
        def specs(self):
            return {"agent": marl.Agents(Unbounded(1), Categorical(2))}

        def reset(self, rng):
            return {"x": torch.zeros(len(rng))}

        def step(self, state, actions, rng):
            return marl.Step({"x": torch.tensor([7.0, 8.0])}, state["x"], torch.tensor([True, False]))

        def observe(self, state):
            return {"agent": state["x"][:, None, None]}

    ours = collect(trainer(Jump(), MAPPO(steps=2, minibatches=1), num_envs=2))[0]
    for batch in (ours, marl.make_env(Jump(), 2).rollout(2, break_when_any_done=False)):
        assert batch["next", "agent", "observation"][:, 0].flatten().tolist() == [7, 8]
        assert batch["agent", "observation"][:, 1].flatten().tolist() == [0, 8]


def test_an_envs_episodes_do_not_depend_on_how_many_envs_there_are():
    few, many = (marl.make_env("spread", n, seed=5).reset()["agent", "observation"] for n in (2, 9))
    assert torch.equal(few, many[:2])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Bounded(0, 5, (1,), domain="discrete"), r"dtype float32.*torch.int64.*has 6 values"),
        (Unbounded(2), "no finite bounds"),
        (MultiOneHot([2, 3]), "Use MultiCategorical"),
        (Categorical(10**6), "limit is 65,536"),
        (5, "Expected a TorchRL spec"),
    ],
)
def test_an_action_spec_that_no_head_can_serve_is_refused(spec, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(probes.Constant(action=spec))


def test_ending_in_the_middle_of_a_promised_round_is_refused():
    class Early(probes.Relay):
        def step(self, state, actions, rng):
            return marl.Step(state, state["answer"], terminated=True)

    with pytest.raises(marl.UserError, match="middle of a round"):
        trainer(Early(), MAPPO(steps=2)).iterate()


def test_a_game_that_draws_from_the_global_generator_cannot_train():
    class Careless(probes.Walk):
        def reset(self, rng):
            return {"x": torch.randn(len(rng), 2)}

    with pytest.raises(marl.UserError, match="Draw from `rng`"):
        trainer(Careless(), MAPPO()).iterate()
