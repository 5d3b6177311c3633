import numpy as np
import pytest
import torch
from torchrl.data import Bounded, Categorical, MultiOneHot, Unbounded
from torchrl.envs import EnvBase, RewardSum, TransformedEnv
from torchrl.envs.utils import check_env_specs

import marl
from marl.algorithms.ppo import MAPPO
from marl.envs.channel import AddedChannel
from marl.envs.wrappers import WithChannel
from marl.games.levers import Levers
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


@pytest.mark.parametrize("draw", [torch.randn, lambda *shape: torch.tensor(np.random.randn(*shape)).float()])
def test_a_game_that_draws_from_a_global_generator_cannot_train(draw):
    class Careless(probes.Walk):
        def reset(self, rng):
            return {"x": draw(len(rng), 2)}

    with pytest.raises(marl.UserError, match="Draw from `rng`"):
        trainer(Careless(), MAPPO()).iterate()


class CountsInPlace(probes.Constant):
    max_steps = 9

    def step(self, state, actions, rng):
        return marl.Step(state, state["one"].add_(1))


def test_changing_the_state_in_place_does_not_rewrite_what_was_stored():
    batch = collect(trainer(CountsInPlace(), MAPPO(steps=3)))[0, 0]
    assert batch["agent", "observation"].flatten().tolist() == [1, 2, 3]
    assert batch["next", "agent", "observation"].flatten().tolist() == [2, 3, 4]


def test_a_new_default_needs_no_annotation():
    assert CountsInPlace().max_steps == 9


def test_what_a_run_would_lose_is_refused(brief):
    game = probes.Walk()
    game.scale = 7
    with pytest.raises(marl.UserError, match=r"Walk.scale was set on the object"):
        brief(game)
    with pytest.raises(marl.UserError, match="annotated attributes"):
        type("Own", (marl.Game,), {"__init__": lambda self: None})


def test_a_misspelt_hook_is_refused(brief):
    with pytest.raises(marl.UserError, match="Did you mean `action_mask`"):
        brief(type("Typo", (probes.Walk,), {"action_masks": lambda self, state: {}})())


def test_a_misspelt_hook_is_found_behind_a_channel_and_a_helper_is_left_alone():
    class Typo(Levers):
        def actives(self, state):
            return {}

        def metric(self, state):
            return state["names"]

        def observe(self, state):
            return {name: self.metric(state) for name in ["agent"]}

    game = WithChannel(inner=Typo(), channel=AddedChannel(vocab_size=2, message_length=1))
    with pytest.raises(marl.UserError, match=r"^[^\n]*`actives`\. Did you mean `active`[^\n]*$"):
        marl.make_env(game, 2)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("step", lambda state: marl.Step(state, 1.0), "must be a tensor"),
        ("step", lambda state: marl.Step(state, {"agent": state["x"], "ghost": state["x"]}), "ghost"),
        ("observe", lambda state: state["x"], "dict by group"),
        ("specs", lambda: {"agent": (Unbounded(1), Categorical(2))}, "marl.Agents"),
    ],
)
def test_a_result_of_the_wrong_kind_is_named(brief, method, result, message):
    with pytest.raises(marl.UserError, match=message):
        brief(type("Wrong", (probes.Walk,), {method: lambda self, *arguments: result(*arguments[:1])})())
