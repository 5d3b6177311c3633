import itertools
import logging
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import StepCounter, TransformedEnv

import marl
from marl.algorithms.ppo import MAPPO
from marl.envs.tasks import Factory
from tests.support.plain_envs import Echo, Line
from tests.support.shortcuts import assert_identical_runs, collect, trainer


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
def test_integer_bounded_actions_are_learned_as_integers(algo):
    run = marl.train(Echo, algo, frames=12_000, num_envs=32, **{"algo.steps": 8, "algo.lr": 3e-3})
    assert run.summary["eval"]["return"] == 1
    actions = Echo(64).rollout(1, marl.load(run))["agents", "action"]
    assert actions.dtype == torch.int64 and actions.unique().tolist() == [2, 3, 4, 5]


@pytest.mark.slow
def test_an_ungrouped_env_learns_and_its_policy_acts_on_the_bare_env():
    run = marl.train(Line, frames=20_000, **{"algo.steps": 12, "algo.lr": 3e-3})
    # Standing still gives -3; walking straight to 0 about -0.8.
    assert run.summary["eval"]["return"] > -1.1
    assert Line(5).rollout(3, marl.load(run))["action"].shape == (5, 3)


def test_a_batch_size_with_two_dimensions_works(brief):
    assert brief(lambda n: Echo(n, batch_size=[n, 1])).summary["eval"]["length"] == 1


def test_a_factory_of_single_envs_is_called_once_for_each(brief):
    from torchrl.envs import PendulumEnv

    run = brief(lambda: TransformedEnv(PendulumEnv(), StepCounter(5)))
    assert run.summary["eval"]["length"] == 5


def test_a_lambda_is_found_again_in_this_process_only(brief, monkeypatch):
    run = brief(lambda n: Line(n, limit=3))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    monkeypatch.setattr("marl.runs.locating._in_memory", {})
    policy = marl.load(run)
    with pytest.raises(marl.UserError, match="task="):
        marl.evaluate(policy)
    assert marl.evaluate(policy, task=lambda n: Line(n, limit=3)) == run.summary["eval"]


def limited(num_envs):
    return TransformedEnv(Line(num_envs, limit=99), StepCounter(5))


@pytest.mark.slow
@pytest.mark.parametrize("task", [Line, Echo, limited])
@pytest.mark.parametrize(("algo", "model"), [("mappo", "gru"), ("maddpg", "mlp")])
def test_a_plain_env_resumes_exactly(brief, task, algo, model):
    whole = brief(task, algo, model=model, frames=128)
    assert_identical_runs(whole, marl.resume(brief(task, algo, model=model), frames=128))


class Weather:
    def __init__(self):
        self.python, self.numpy, self.gusts = random.Random(0), np.random.RandomState(0), [0.0]
        self.lock, self.folder = threading.Lock(), Path("maps")

    def blow(self):
        self.gusts = [*self.gusts[-2:], self.python.random() - self.numpy.rand()]
        return sum(self.gusts)


class HoldsAnObject(Line):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.weather, self.logger, self.shape_of = Weather(), logging.getLogger("env"), lambda x: x

    def move(self, action):
        return super().move(action) + self.weather.blow()


@pytest.mark.slow
def test_an_env_that_keeps_its_state_in_objects_resumes_exactly(brief):
    assert_identical_runs(brief(HoldsAnObject, frames=128), marl.resume(brief(HoldsAnObject), frames=128))


@pytest.mark.parametrize("hide", [lambda counter: counter, lambda counter: lambda: next(counter)])
def test_an_env_that_cannot_be_saved_keeps_its_counters_and_starts_episodes_that_it_has_not_played(brief, capsys, hide):
    built = []

    class Opaque(Line):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.clock, self.port, self.steps, self.seeds = hide(itertools.count()), len(built), 0, []
            built.append(self)

        def _set_seed(self, seed):
            self.seeds = [seed]
            super()._set_seed(seed)

        def move(self, action):
            self.steps += 1
            return super().move(action) + (self.clock() if callable(self.clock) else next(self.clock)) / 100

    run, trained = brief(Opaque, frames=32), [built[0]]
    for frames in (64, 96):
        first = len(built)
        marl.resume(run, frames=frames)
        trained.append(built[first])
        assert built[first].port == first
    assert [env.steps for env in trained] == [8, 16, 24] and len({env.seeds[0] for env in trained}) == 3
    assert capsys.readouterr().err.count("will differ from an unbroken one") == 2


@pytest.mark.parametrize(
    ("task", "message"),
    [(Line(2), "Pass a function"), (lambda n: Line(3), "asked for 4 envs"), (lambda n: 1, "must return a TorchRL")],
)
def test_a_bad_factory_is_refused(brief, task, message):
    with pytest.raises(marl.UserError, match=message):
        brief(task)


class MovesInPlace(Line):
    def observe(self):
        return self.x

    def _step(self, tensordict):
        self.x += 1
        kept = self.x
        out = super()._step(tensordict.copy().set("action", torch.ones(len(kept), dtype=torch.int64)))
        self.x = kept
        return out.set("observation", kept)


def test_an_env_that_changes_its_outputs_in_place_does_not_rewrite_the_batch():
    batch = collect(trainer(Factory(build=MovesInPlace), MAPPO(steps=4)))
    moved = batch["next", "agent", "observation"] - batch["agent", "observation"]
    torch.testing.assert_close(moved, torch.ones_like(moved))


class NestedActions(Line):
    """Actions in Composites of shape [n_envs, 1], and observations at the root."""

    def __init__(self, num_envs, names=("agents",)):
        super().__init__(num_envs)
        own = Composite(action=Bounded(0, 2, (num_envs, 1), dtype=torch.int64), shape=(num_envs, 1))
        self.action_spec = Composite({name: own.clone() for name in names}, shape=[num_envs])

    def _step(self, tensordict):
        return super()._step({"action": tensordict["agents", "action"][:, 0]})


def test_one_nested_action_beside_root_observations_trains(brief):
    assert brief(NestedActions).summary["eval"]["length"] == 6
    marl.check(NestedActions)


def test_two_groups_of_actions_are_never_merged_into_one_agent_that_sees_all(brief):
    with pytest.raises(marl.UserError, match="one agent would see everything"):
        brief(lambda n: NestedActions(n, ("speaker", "listener")))


def test_ordinary_words_stay_observations_and_special_ones_are_remarked_on():
    def build(num_envs):
        env = Line(num_envs)
        names = ("observation", "left", "answer", "state")
        env.observation_spec = Composite({name: Unbounded((num_envs, 1)) for name in names}, shape=[num_envs])
        return env

    contract = marl.make_env(build).contract
    assert [space.env_key[0] for space in contract.groups[0].observations] == ["answer", "left", "observation"]
    assert "Only the critic sees 'state'" in contract.describe()


def test_a_mask_under_another_name_is_refused(brief):
    def build(num_envs):
        env = Line(num_envs)
        env.observation_spec = env.observation_spec.clone().set("legal", Binary(shape=(num_envs, 3), dtype=torch.bool))
        return env

    with pytest.raises(marl.UserError, match=r"legal looks like a mask.* call it 'action_mask'"):
        brief(build)
