"""A file takes the observations that the env has before its normalising transforms."""

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    CatFrames,
    ClipTransform,
    Compose,
    ObservationNorm,
    RewardSum,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

import marl
from marl.export.normalisers import normalisers_of
from tests.support.plain_envs import Line

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*VecNorm")
SEEN = ("crew", "observation")


class Gauges(Line):
    """One agent reads a gauge near 100, and the other one near -20."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        group = (num_envs, 2)
        self.observation_spec = Composite(
            crew=Composite(observation=Unbounded((*group, 1)), shape=group), shape=group[:1]
        )
        self.action_spec = Composite(
            crew=Composite(action=Bounded(-1.0, 1.0, (*group, 1)), shape=group), shape=group[:1]
        )

    def shown(self, step):
        gauges = torch.stack([100 + 10 * self.draw(), self.draw() - 20], 1)
        return step.exclude("observation").set("crew", TensorDict(observation=gauges, batch_size=gauges.shape[:2]))

    def _reset(self, tensordict):
        return self.shown(super()._reset(tensordict))

    def _step(self, tensordict):
        return self.shown(super()._step({"action": torch.ones(len(self.x))}))


def behind(*transforms):
    return lambda n: TransformedEnv(Gauges(n), Compose(*(make() for make in transforms)))


def running():
    return VecNormV2([SEEN, "reward"], decay=1)


@pytest.mark.parametrize(
    "transforms",
    [
        (running, RewardSum),
        (lambda: VecNorm([SEEN], decay=0.9),),
        (lambda: ObservationNorm(3.0, 0.5, [SEEN]), running, lambda: ClipTransform([SEEN], low=-1.0, high=1.0)),
    ],
)
def test_a_normaliser_does_what_the_envs_transforms_do(transforms):
    env, raw = marl.make_env(behind(*transforms), 3), marl.make_env(Gauges, 3)
    env.rollout(6)
    env.use_statistics(env.statistics())
    env.set_seed(0)
    normaliser = normalisers_of(env, env.contract.groups[0])[SEEN]
    torch.testing.assert_close(normaliser(raw.reset()[SEEN]), env.reset()[SEEN], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_file_acts_on_raw_observations_as_the_policy_does_behind_its_env(brief):
    run = brief(behind(running))
    assert marl.export_policy(run, "out")["crew"]["inputs"]["observation"]["raw"]
    policy, env = marl.load(run), marl.make_env(behind(running), 5)
    env.use_statistics(policy.statistics)
    expected = policy(env.reset())["crew", "action"].flatten().numpy()
    feed = {"observation": marl.make_env(Gauges, 5).reset()[SEEN].reshape(10, 1).numpy(), "agent": np.tile([0, 1], 5)}
    (actions,) = onnxruntime.InferenceSession("out/crew.onnx").run(["action"], feed)
    np.testing.assert_allclose(actions.flatten(), expected, atol=1e-6)
    assert np.ptp(expected) > 1e-3


@pytest.mark.slow
def test_normalised_values_that_are_reworked_need_the_key(brief):
    run = brief(behind(running, lambda: CatFrames(2, -1, [SEEN])))
    with pytest.raises(marl.UserError, match=r"CatFrames makes crew\.observation .* --normalised-inputs"):
        marl.export_policy(run, "out")
    assert "raw" not in marl.export_policy(run, "out", normalised_inputs=True)["crew"]["inputs"]["observation"]
