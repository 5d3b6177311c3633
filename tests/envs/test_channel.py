import json

import pandas as pd
import pytest
import torch
from torchrl.envs.utils import check_env_specs

import marl
from marl.algorithms.dial import DIAL
from marl.algorithms.unroll import differentiable_unroll as unroll
from marl.config.schema import wrap_task
from marl.envs.channel import Channel
from marl.randomness import Random
from tests.support.plain_envs import Line
from tests.support.probes import Masked, Roles
from tests.support.shortcuts import assert_identical_runs, collect, trainer

RNG = Random.from_seeds([0])
WIDE = {"vocab_size": 5, "message_length": 3, "variable_length": True, "length_cost": 0.25}
TASKS = ["spread", marl.VMAS(scenario="simple_spread", max_steps=5), marl.PettingZoo(env="mpe2.simple_spread_v4")]


def test_the_end_counts_as_a_symbol_and_nothing_after_it_is_heard():
    channel = Channel(message_length=3, variable_length=True, length_cost=1)
    messages = torch.tensor([[1, 2, 3], [1, 2, 0], [0, 2, 3], [1, 0, 3]])
    assert channel.cost(messages).tolist() == [3, 3, 1, 2]
    assert channel.transmit(messages, RNG.split(4)).tolist() == [[1, 2, 3], [1, 2, 0], [0, 0, 0], [1, 0, 0]]


def test_with_a_fixed_length_zero_is_an_ordinary_symbol():
    assert Channel().transmit(torch.tensor([[0, 3]]), RNG).tolist() == [[0, 3]]


def test_noise_replaces_symbols_at_its_rate_and_leaves_the_end_alone():
    channel = Channel(vocab_size=5, message_length=3, variable_length=True, noise=0.4)
    heard = channel.transmit(torch.tensor([[2, 0, 4]]).expand(20_000, 3), RNG.split(20_000))
    assert (heard[:, 0].bincount() / 20_000).tolist() == pytest.approx([0, 0.1, 0.7, 0.1, 0.1], abs=0.012)
    assert not heard[:, 1:].any()


def test_the_referential_game_charges_the_team_for_length_and_cuts_the_message():
    env = marl.make_env("referential", 1, **WIDE)
    after = env.step(env.rand_action(env.reset()).set(("speaker", "action"), torch.tensor([[[4, 0, 2]]])))["next"]
    assert after["listener", "observation", "message"].flatten().tolist() == [4, 0, 0]
    assert after["speaker", "reward"].item() == after["listener", "reward"].item() == -0.5


@pytest.mark.parametrize("task", TASKS, ids=str)
def test_an_added_channel_delivers_the_others_messages_a_step_later_and_charges_the_speaker(task):
    def second_step(channel):
        env = marl.make_env(task, 2, channel=channel)
        torch.manual_seed(0)
        step = env.rand_action(env.reset())
        group, spaces = env.contract.groups[0], {s.key[-1]: s for s in env.contract.groups[0].observations}
        assert not step[spaces["heard"].env_key].any()
        step[group.actions[-1].space.env_key] = torch.tensor([[1, 2, 3], [4, 0, 4], [0, 1, 1]]).expand(2, 3, 3)
        after = env.step(step)["next"]
        check_env_specs(env)
        return after[spaces["heard"].env_key][0].tolist(), after["agent", "reward"][0].flatten()

    heard, reward = second_step(WIDE)
    assert heard == [[[4, 0, 0], [0, 0, 0]], [[1, 2, 3], [0, 0, 0]], [[1, 2, 3], [4, 0, 0]]]
    assert (second_step(WIDE | {"length_cost": 0})[1] - reward).tolist() == pytest.approx([0.75, 0.5, 0.25], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_a_run_with_an_added_channel_resumes_exactly_and_takes_interventions(brief, task):
    config = {"channel": WIDE | {"noise": 0.2}, "model": {"speaker": "gru", "listener": "transformer"}}
    run = marl.resume(brief(task, **config), frames=96)
    assert_identical_runs(run, brief(task, frames=96, **config))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"] != marl.evaluate(marl.load(run), intervene="mute")


def test_in_a_turn_based_env_only_the_agent_on_turn_speaks():
    env = marl.make_env(marl.PettingZoo(env="pettingzoo.classic.tictactoe_v3"), channel={"message_length": 1})
    step = env.rand_action(env.reset()).set(("player", "say"), torch.tensor([[[7], [9]]]))
    assert env.step(step)["next", "player", "heard"].flatten().tolist() == [0, 7]


class Secrets(Roles):
    """Each of two agents sees a bit and must name the other's at the second step."""

    def specs(self):
        from torchrl.data import Categorical

        return {"agent": marl.Agents({"bit": Categorical(2), "late": Categorical(2)}, Categorical(2), n=2)}

    def reset(self, rng):
        bits = rng.integers(2, 2)
        return {"bits": bits, "late": torch.zeros_like(bits)}

    def step(self, state, actions, rng):
        right = (actions["agent"] == state["bits"].flip(1)).float().mean(1) * state["late"][:, 0]
        return marl.Step({**state, "late": torch.ones_like(state["late"])}, right, state["late"][:, 0] == 1)

    def observe(self, state):
        return {"agent": {"bit": state["bits"], "late": state["late"]}}


@pytest.mark.parametrize("algo", ["mappo", "dial"])
@pytest.mark.slow
def test_agents_learn_to_use_an_added_channel(algo):
    config = {"algo.steps": 2, "algo.lr": 1e-2, "model.hidden": [32], "channel": {"vocab_size": 4, "message_length": 1}}
    policy = marl.load(marl.train(Secrets(), algo, frames=20_000, num_envs=128, **config))
    assert marl.evaluate(policy)["return"] == 1
    assert marl.evaluate(policy, intervene="shuffle")["return"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        ("referential", {"channel": {"noise": 0.1}}, "channel of its own"),
        (Masked(), {"channel": {"noise": 0.1}}, "at least two agents"),
        (Line, {"channel": {"noise": 0.1}}, "at least two agents"),
        ("spread", {"channel": {"length_cost": 0.1}}, "variable_length=true"),
        ("spread", {"model": {"speaker": "gru"}}, "this task has none"),
    ],
)
def test_a_channel_that_cannot_work_is_refused(brief, task, config, message):
    with pytest.raises(marl.UserError, match=message):
        brief(task, **config)


@pytest.mark.parametrize("task", TASKS, ids=str)
def test_a_delayed_message_is_heard_so_many_steps_later_and_never_in_the_next_episode(task):
    env = marl.make_env(task, 2, channel={"message_length": 1, "delay": 2})
    group = env.contract.groups[0]
    say, heard = group.actions[-1].space.env_key, next(s.env_key for s in group.observations if s.message)
    for _ in range(2):
        step, first_hears = env.reset(), []
        for t in range(4):
            step = env.rand_action(step).set(say, (torch.arange(3) + 3 * t + 1).view(1, 3, 1).repeat(2, 1, 1))
            step = env.step_mdp(env.step(step))
            first_hears.append(step[heard][0, 0].flatten().tolist())
        assert first_hears == [[0, 0], [0, 0], [2, 3], [5, 6]]


class Slow(Secrets):
    """The bits are shown at the first step only, and must be named at the fourth."""

    max_steps = 4

    def specs(self):
        from torchrl.data import Categorical

        return {"agent": marl.Agents({"bit": Categorical(2), "late": Categorical(4)}, Categorical(2), n=2)}

    def step(self, state, actions, rng):
        last = state["late"][:, 0] == 3
        right = (actions["agent"] == state["bits"].flip(1)).float().mean(1) * last
        return marl.Step({**state, "late": (state["late"] + 1).clamp(max=3)}, right, last)

    def observe(self, state):
        return {"agent": {"bit": state["bits"] * (state["late"] == 0), "late": state["late"]}}


def test_the_gradient_of_a_delayed_message_goes_to_the_step_that_said_it():
    task = wrap_task(Slow(), {"channel": {"vocab_size": 2, "message_length": 1, "delay": 2}})
    run, said = trainer(task, DIAL(steps=8)), []

    def speak(link, actor, head, data):
        said.append(head.straight_through(data[head.space.key]).detach().requires_grad_())
        return said[-1]

    heard = [data["agent", "observation", "heard"] for _, _, data in unroll(run.policy, collect(run), speak, False)]
    for t in range(3, 8):
        gradients = torch.autograd.grad(heard[t].sum(), said, allow_unused=True, retain_graph=True)
        reached = [i for i, x in enumerate(gradients) if x is not None and x.any()]
        assert reached == {3: [0], 7: [4]}.get(t, [])
    assert heard[3].flatten(3).equal(said[0].flip(2))


@pytest.mark.slow
def test_dial_learns_through_a_delay_which_interventions_influence_and_recordings_follow(cli):
    channel = {"vocab_size": 2, "message_length": 1, "delay": 2}
    config = {"algo.steps": 4, "algo.lr": 1e-2, "model.hidden": [32], "channel": channel, "eval.every": 10_000}
    run = marl.train(Slow(), "dial", frames=60_000, num_envs=128, compile=False, run_dir="run", **config)
    policy = marl.load(run)
    assert marl.evaluate(policy)["return"] == 1
    for changes in ({"intervene": "shuffle"}, {"intervene": "mute"}, {"channel": {"delay": 1}}):
        assert marl.evaluate(policy, **changes)["return"] == pytest.approx(0.5, abs=0.05)
    speakers = json.loads(cli("language run --json --episodes 64")[1])["speakers"].values()
    assert all(speaker["metrics"]["causal_influence"]["value"] > 0.5 for speaker in speakers)
    assert cli("record run --episodes 4 --gif-episodes 0")[0] == 0
    steps = pd.read_csv("run/recording/steps.csv").set_index(["step", "agent", "episode"]).sort_index()
    assert steps.loc[3, "agent_0"]["observation.heard"].equals(steps.loc[0, "agent_1"]["message"])


def test_a_delay_that_outlasts_the_episode_is_refused():
    with pytest.raises(marl.UserError, match="no message would arrive"):
        marl.make_env(Slow(), channel={"delay": 3})
