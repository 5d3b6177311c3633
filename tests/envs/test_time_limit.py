"""A time limit that an env reports as termination is a truncation in training, and an ending by a rule is not."""

import pytest
import torch
from gymnasium import spaces
from torchrl.data import Categorical, Composite

import marl
from marl.algorithms.ppo import MAPPO
from marl.envs.tasks import Factory
from marl.runs.folder import RunFolder
from tests.support.plain_envs import Leavers, Line
from tests.support.shortcuts import assert_identical_runs, collect, trainer


class OnlyDone(Line):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.done_spec = Composite(done=Categorical(2, (num_envs, 1), dtype=torch.bool), shape=[num_envs])

    def _step(self, tensordict):
        return super()._step(tensordict).exclude("terminated", "truncated")


class ShowsTheTime(OnlyDone):
    def observe(self):
        return self.t + self.x / 100


class PaysAtTheEnd(OnlyDone):
    def _step(self, tensordict):
        after = super()._step(tensordict)
        return after.set("reward", (after["done"] & (self.x > 0)).float())


class EndsOnAPlaceholder(OnlyDone):
    def observe(self):
        return self.x * (self.t < self.limit)


class EndsByChance(OnlyDone):
    def endings(self):
        return self.draw() > 0.5, self.t < 0


class OptsOut(OnlyDone):
    find_time_limit = False


class SaysTerminated(Line):
    def endings(self):
        return super().endings()[::-1]


def test_where_an_env_has_only_done_its_time_limit_is_a_truncation_from_the_first_batch_on(capsys):
    run = trainer(Factory(build=OnlyDone), MAPPO(steps=8))
    after = torch.cat([collect(run)["next"] for _ in range(2)], 2)
    assert not after["terminated"].any() and after["truncated"][0, 0, :, 0].nonzero().flatten().tolist() == [5, 11]
    assert capsys.readouterr().err.count("after 6 steps") == 1


@pytest.mark.parametrize("env", [ShowsTheTime, PaysAtTheEnd, EndsOnAPlaceholder, EndsByChance, OptsOut, SaysTerminated])
def test_any_other_ending_stays_a_termination(env):
    run = trainer(Factory(build=env), MAPPO(steps=16))
    after = torch.cat([collect(run)["next"] for _ in range(3)], 2)
    assert after["terminated"].any() and not after["truncated"].any()


class Long(Leavers):
    """The rich agent leaves at once, and the poor one is terminated after 12 steps that all look the same."""

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def step(self, actions):
        self.t += 1
        gone = {agent: agent == "rich_0" or self.t == 12 for agent in actions}
        self.agents = [agent for agent in self.agents if not gone[agent]]
        return dict.fromkeys(actions, 0), dict.fromkeys(actions, 1.0), gone, dict.fromkeys(actions, False), {}


@pytest.mark.parametrize("found", [True, False])
def test_at_a_time_limit_only_the_agents_that_still_play_keep_a_future(found):
    run = trainer(marl.PettingZoo(env=Long, find_time_limit=found), MAPPO(steps=12))
    batch, contract = collect(run), run.env.contract
    assert [group.name for group in contract.groups] == ["rich", "poor"]
    assert contract.terminated(batch)[0, 0, -1].tolist() == [True, not found]
    assert contract.team(batch["next"], "active")[0, 0, -1].tolist() == [False, found]


@pytest.mark.slow
def test_a_run_resumes_exactly_and_one_from_before_limits_were_found_goes_on_without(brief):
    keys = {"algo.steps": 4}
    assert_identical_runs(brief(OnlyDone, **keys), marl.resume(brief(OnlyDone, frames=16, **keys), frames=64))
    folder = RunFolder(brief(OnlyDone, frames=16, **keys))
    checkpoint = folder.load("last")
    del checkpoint["rollout"]["time_limit"]
    folder.save("last", checkpoint | {"format_version": 1, "running_returns": checkpoint["running_returns"][..., 0]})
    assert marl.resume(folder, frames=64).metrics == brief(OptsOut, **keys).metrics != brief(OnlyDone, **keys).metrics
