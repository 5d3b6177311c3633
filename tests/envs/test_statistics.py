from types import SimpleNamespace

import pytest
import torch
from torchrl.data import Bounded, Composite
from torchrl.envs import (
    ObservationNorm,
    ParallelEnv,
    PendulumEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

import marl
from marl.partners.policies import borrow, take_statistics
from marl.runs.folder import RunFolder
from tests.support.plain_envs import Line
from tests.support.shortcuts import assert_identical_runs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*VecNorm")
SEEN = ["observation"]


class Shifted(Line):
    """Every env shows `shift` and `shift + 2` in turn: their mean is `shift + 1`, and their deviation 1."""

    def __init__(self, num_envs, shift):
        super().__init__(num_envs, limit=99)
        self.observation_spec = Composite(observation=Bounded(0.0, 99.0, (num_envs, 1)), shape=[num_envs])
        self.shift = shift

    def observe(self):
        return self.shift + 2 * (self.t % 2)


def fitted_once(env):
    env = TransformedEnv(env, ObservationNorm(in_keys=SEEN, standard_normal=True))
    list(env.transform.modules())[-1].init_stats(100, reduce_dim=(0, 1), cat_dim=1)
    return env


NORMALISED = {
    "per env": lambda env: TransformedEnv(env, VecNormV2(SEEN, decay=1)),
    "reduced": lambda env: TransformedEnv(env, VecNormV2(SEEN, decay=1, reduce_batch_dims=True)),
    "old": lambda env: TransformedEnv(env, VecNorm(SEEN, decay=1)),
    "fitted once": fitted_once,
}


@pytest.mark.parametrize("kind", NORMALISED)
def test_another_env_normalises_with_trainings_statistics_and_fits_none(kind):
    training = marl.make_env(lambda n: NORMALISED[kind](Shifted(n, 10)), 2)
    training.rollout(9)
    statistics = training.statistics()
    other = marl.make_env(lambda n: NORMALISED[kind](Shifted(n, 20)), 3)
    other.use_statistics(statistics)
    other.contract.require_match(training.contract)
    seen = other.rollout(4)["observation"][..., 0]
    torch.testing.assert_close(seen, torch.tensor([9.0, 11, 9, 11]).expand(3, 4), atol=0.1, rtol=0)
    torch.testing.assert_close(other.statistics(), statistics)
    training.rollout(2)
    torch.testing.assert_close(other.statistics(), statistics)


def pendulum():
    return TransformedEnv(TransformedEnv(PendulumEnv(), StepCounter(5)), VecNormV2(["thdot", "reward"], decay=1))


def test_the_statistics_of_single_envs_are_pooled():
    training, other = marl.make_env(pendulum, 2), marl.make_env(pendulum, 3)
    training.rollout(3)
    other.use_statistics(training.statistics())
    other.rollout(2)
    means = torch.stack([env.transform[-1].loc["thdot"] for env in training.base_env._envs])
    assert means[0] != means[1]
    for env in other.base_env._envs:
        torch.testing.assert_close(env.transform[-1].loc["thdot"], means.mean())


def test_an_env_without_such_transforms_has_no_statistics_and_takes_none():
    env = marl.make_env(Line)
    assert env.statistics() == {}
    env.use_statistics({})
    with pytest.raises(marl.UserError, match=r"behind the transforms \['VecNormV20'\], but this env has \[\]"):
        env.use_statistics(marl.make_env(pendulum).statistics())


def test_statistics_inside_other_processes_are_refused():
    with pytest.raises(marl.UserError, match="around the ParallelEnv"):
        marl.make_env(lambda n: ParallelEnv(n, pendulum), 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["per env", "old"])
def test_a_normalised_env_passes_the_check_and_resumes_exactly(brief, kind):
    def task(n):
        return NORMALISED[kind](Line(n))

    marl.check(task)
    assert_identical_runs(brief(task, frames=128), marl.resume(brief(task), frames=128))


@pytest.mark.slow
def test_statistics_survive_a_resume_that_starts_new_episodes(brief):
    def task(n):
        env = Line(n)
        env.simulator = iter(())
        return NORMALISED["per env"](env)

    run = marl.resume(brief(task, frames=256), frames=288)
    assert RunFolder(run).load("last")["rollout"]["statistics"]["VecNormV20/count/observation"] > 288 / 4


def shifted(shift, kind="per env"):
    return lambda n: NORMALISED[kind](TransformedEnv(Shifted(n, shift), StepCounter(4)))


def test_a_warm_start_goes_on_from_the_statistics_of_its_weights(brief):
    first = brief(shifted(10))
    then, now = (RunFolder(run).load("last")["statistics"] for run in (first, brief(shifted(20), init_from=first)))
    count, mean = "VecNormV20/count/observation", "VecNormV20/loc/observation"
    assert now[count] == pytest.approx(2 * then[count], abs=2) and now[mean] == pytest.approx(then[mean] + 5, abs=0.3)


@pytest.mark.parametrize("kind", ["per env", "old", "fitted once"])
def test_a_frozen_partner_keeps_the_statistics_of_its_training(brief, kind):
    first, env = brief(shifted(10, kind)), marl.make_env(shifted(20, kind), 4)
    config = SimpleNamespace(partners={"agent": str(first.dir)}, groups={}, seed=0, init_from=None, task=None)
    take_statistics(config, env, borrow(config))
    env.rollout(3)
    torch.testing.assert_close(env.statistics(), marl.load(first).statistics)


def test_runs_with_other_statistics_cannot_share_an_env(brief):
    first, second = brief(shifted(10)), brief(shifted(20))
    policy = marl.load(first)
    (group,) = (actor.group.name for actor in policy.actors)
    assert marl.evaluate(policy, partners={group: first})["return"] == first.summary["eval"]["return"]
    for partner in (second, marl.load(second)):
        with pytest.raises(marl.UserError, match="different statistics"):
            marl.evaluate(policy, partners={group: partner})
    with pytest.raises(marl.UserError, match="trained without normalising transforms"):
        brief(shifted(10), init_from=brief(lambda n: TransformedEnv(Shifted(n, 10), StepCounter(4))))


def test_a_reloaded_policy_is_evaluated_with_the_statistics_of_its_training(brief):
    def task(shift):
        return lambda n: NORMALISED["per env"](TransformedEnv(Shifted(n, shift), StepCounter(4)))

    run, seen = brief(task(10)), []
    policy = marl.load(run)
    assert marl.evaluate(policy) == run.summary["eval"]
    policy.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["observation"].mean().item()))
    marl.evaluate(policy, task=task(20))
    assert seen[:2] == pytest.approx([9.5, 11.5], abs=0.5)  # An episode shows 10 three times, and 12 twice.
