"""A gallery of broken envs. `marl check` must name each one's fault, and pass the sound ones."""

import functools
import re

import pytest
import torch
from torchrl.data import Bounded, Composite

import marl
from tests.support import probes
from tests.support.plain_envs import Echo, Leavers, Line, Unseeded
from tests.support.probes import Masked, Walk


class WrongDtype(Line):
    def observe(self):
        return self.x.double()


class OutOfBounds(Line):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.observation_spec = Composite(observation=Bounded(-1.0, 1.0, (num_envs, 1)), shape=[num_envs])


class LateNaN(Line):
    def observe(self):
        return self.x / (self.t != 4) * (self.t != 4)


class ResetsEveryone(Line):
    def where(self, tensordict):
        return self.t >= 0


class Leaks(Line):
    def move(self, action):
        return super().move(action) + action.float().mean() / 10


class OneDrawForAll(Line):
    def draw(self):
        return super().draw()[:1]


class OneGustForAll(Line):
    def move(self, action):
        return super().move(action) + self.draw()[:1]


class Unseedable(Line):
    def draw(self):
        return torch.rand(self.x.shape)


class IgnoresItsSeed(Line):
    def _set_seed(self, seed):
        self.generator.manual_seed(0)


class LimitAsTermination(Line):
    def endings(self):
        return super().endings()[::-1]


class VisibleClock(LimitAsTermination):
    def observe(self):
        return self.t.clone()


class NoAgentDimension(Walk):
    def observe(self, state):
        return {"agent": state["x"]}


class RewardOfWrongShape(Walk):
    def step(self, state, actions, rng):
        return marl.Step(state, state["x"].sum())


class StateChangesType(Walk):
    def step(self, state, actions, rng):
        return marl.Step({"x": state["x"].long()}, state["x"])


class NoLegalAction(Masked):
    def action_mask(self, state):
        return {"agent": super().action_mask(state)["agent"] & (state["answer"][..., None] > 0)}


class StateOnSelf(Walk):
    def reset(self, rng):
        self.wind = rng.normal(2) + getattr(self, "wind", 0)
        return super().reset(rng)

    def observe(self, state):
        return {"agent": (state["x"] + self.wind)[..., None]}


class GlobalDraws(Walk):
    def reset(self, rng):
        return {"x": torch.randn(len(rng), 2)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "check", "message"),
    [
        (functools.partial(Echo, dtype=torch.float32), "specs", r"float32.*Categorical\(4\)"),
        (WrongDtype, "outputs", r"observation after a reset should be float32 \[16, 1\], got float64"),
        (OutOfBounds, "outputs", r"allows a number in \[-1, 1\]"),
        (LateNaN, "outputs", "observation is nan in env 0 at step 4"),
        (NoAgentDimension(), "outputs", r"expected float32 \[16, 2, 1\], got float32 \[16, 2\]"),
        (RewardOfWrongShape(), "outputs", r"reward of 'agent' must be a tensor of shape"),
        (StateChangesType(), "outputs", r"state\['x'\]: reset gave float32"),
        (NoLegalAction(), "outputs", "no legal action"),
        (ResetsEveryone, "a partial reset", "_reset"),
        (Leaks, "envs do not affect", "env 0 alone changed"),
        (OneDrawForAll, "each env has its own", "after a reset.*one value for each env"),
        (OneGustForAll, "each env has its own", "at step 1"),
        (marl.VMAS(scenario="simple_push", max_steps=5, shared_goal=True), "each env has its own", "agent.observation"),
        (Unseedable, "a seed reproduces", "same seed and actions differ"),
        (IgnoresItsSeed, "a seed reproduces", "Different seeds give the same"),
        (GlobalDraws(), "a seed reproduces", "Draw only from `rng`"),
        (StateOnSelf(), "a seed reproduces", "differ"),
        (marl.PettingZoo(env=Unseeded), "a seed reproduces", "differ"),
        (LimitAsTermination, "a time limit", "exactly 6 steps.*truncated"),
    ],
)
def test_a_broken_env_fails_the_one_check_for_its_fault(task, check, message):
    with pytest.raises(marl.UserError) as error:
        marl.check(task)
    failures = re.findall(r"^failed +(.*)\n +(.*)", str(error.value), re.MULTILINE)
    assert len(failures) == 1 and failures[0][0].startswith(check) and re.search(message, failures[0][1]), failures


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        *("referential", "speaker_listener", "reference", "matrix", Line, Echo, VisibleClock),
        *(Walk(), Masked(), probes.Recall(), probes.Hybrid(), probes.Crowd()),
        marl.VMAS(scenario="speaker_listener", max_steps=5),
        marl.VMAS(scenario="simple_reference", max_steps=5),
        marl.VMAS(scenario="balance", max_steps=5),
        marl.PettingZoo(env=Leavers),
        marl.PettingZoo(env="pettingzoo.classic.tictactoe_v3"),
        marl.Gymnasium(env="CartPole-v1"),
    ],
)
def test_a_sound_env_passes_without_a_warning(task):
    assert not re.search("^warning", marl.check(task), re.MULTILINE)


def test_an_episode_that_never_ends_draws_a_warning():
    assert "No episode ended" in marl.check(probes.Constant(max_steps=None))


def test_the_report_counts_the_values_of_each_action():
    assert "an integer in 2..5, 4 values (Bounded includes its high)" in marl.check(Echo)
