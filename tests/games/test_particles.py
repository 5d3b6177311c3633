"""The same state and 25 scripted actions give mpe2's observations and rewards."""

import numpy as np
import pytest
import torch
from mpe2 import simple_reference_v3, simple_speaker_listener_v4, simple_spread_v4

import marl

THEIRS = {"speaker_listener": simple_speaker_listener_v4, "spread": simple_spread_v4, "reference": simple_reference_v3}


def copy_state(task, state, world):
    for agent, position in zip([a for a in world.agents if a.movable], state["position"][0], strict=True):
        agent.state.p_pos = position.double().numpy()
    for landmark, position in zip(world.landmarks, state["landmarks"][0], strict=True):
        landmark.state.p_pos = position.double().numpy()
    goals = {"speaker_listener": "goal", "reference": "others_goal"}
    for agent, goal in zip(world.agents, state[goals[task]][0] if task in goals else [], strict=False):
        agent.goal_b = world.landmarks[goal]


def their_action(step, agent, continuous):
    group, index = agent.rsplit("_", 1)
    action = step[group, "action"][0, int(index)]
    if isinstance(action, torch.Tensor):
        return action.numpy() if continuous else int(action)
    return torch.cat([action["move"], action["say"]]).numpy() if continuous else int(action["move"] + 5 * action["say"])


@pytest.mark.parametrize("task", THEIRS)
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_game_matches_mpe2_step_for_step(task, continuous, seed):
    torch.manual_seed(seed)
    ours = marl.make_env(task, seed=seed, continuous_actions=continuous)
    theirs = THEIRS[task].parallel_env(continuous_actions=continuous)
    theirs.reset(seed=0)
    step = ours.reset()
    if task == "spread":
        ours.state["position"] /= 5  # So that agents collide.
    copy_state(task, ours.state, theirs.unwrapped.world)
    for _ in range(25):
        step = ours.rand_step(step)
        seen, rewards, terminated, truncated, _ = theirs.step(
            {a: their_action(step, a, continuous) for a in theirs.agents}
        )
        step = step["next"]
        for agent in theirs.possible_agents:
            group, index = agent.rsplit("_", 1)
            np.testing.assert_allclose(step[group, "observation"][0, int(index)], seen[agent], atol=1e-5)
            np.testing.assert_allclose(step[group, "reward"][0, int(index)], rewards[agent], atol=1e-5)
            assert (step["terminated"].item(), step["truncated"].item()) == (terminated[agent], truncated[agent])
    assert step["truncated"]


def test_each_env_has_its_own_goal():
    env = marl.make_env("speaker_listener", 3000)
    env.reset()
    assert (env.state["goal"].flatten().bincount() - 1000).abs().max() < 100


def test_a_policy_from_our_game_plays_mpe2s_own(brief):
    policy = marl.load(brief("speaker_listener"))
    assert marl.evaluate(policy, 4, task=marl.PettingZoo(env=simple_speaker_listener_v4))["length"] == 25
