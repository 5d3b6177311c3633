"""A task means the same on every device."""

import contextlib

import pytest
import torch
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from torchrl.envs import EnvBase

import marl
from marl.specs.picks import PicksSpec
from marl.specs.spaces import Space
from marl.specs.spec_moves import faithful_moves
from tests.support.devices import JOBS, job, on_both, on_both_for

SPECS = {
    "picks": lambda: marl.picks(5, 2),
    "discrete floats": lambda: Bounded(0, 3, (2,), domain="discrete"),
    "continuous integers": lambda: Bounded(0, 3, (2,), dtype=torch.int64, domain="continuous"),
    "unbounded discrete floats": lambda: Unbounded(2, domain="discrete"),
    "unbounded continuous integers": lambda: Unbounded(2, dtype=torch.int32, domain="continuous"),
    "bounds of its own for each": lambda: Bounded(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 5.0])),
    "categorical": lambda: Categorical(4, (2,), dtype=torch.int32),
    "several categoricals": lambda: MultiCategorical([2, 3], (4, 2)),
    "one of several categoricals": lambda: MultiCategorical([3]),
    "one-hot": lambda: OneHot(3, (2, 3)),
    "binary": lambda: Binary(3),
}


class Specs(EnvBase):
    """A user's env of which only the specs matter."""

    _reset = _step = None

    def __init__(self, action, device="cpu"):
        super().__init__(device=device, batch_size=[1])
        count = Unbounded((1, 1), domain="discrete")
        self.observation_spec = Composite(items=Unbounded((1, 5, 2)), count=count, shape=[1])
        self.action_spec, self.reward_spec = action, Unbounded((1, 1))

    def _set_seed(self, seed):
        pass


@on_both_for("name", JOBS, quick=JOBS)
def test_a_task_has_the_same_contract_as_on_the_cpu(device, name):
    config, contracts = job(name)[0], []
    options = {key.removeprefix("task."): x for key, x in config.items() if key.startswith("task.")}
    for place in ("cpu", device):
        env = marl.make_env(config["task"], 2, device=place, channel=config.get("channel"), **options)
        with contextlib.closing(env):
            contracts.append(env.contract.to_dict())
    assert contracts[0] == contracts[1]
    picks = any(action.among for _, action in env.contract.actions())
    assert picks == (name in ("tsp", "knapsack", "shopping", "pointing"))


def opened(action, device, moved=False):
    """Return the contract of a user's env that marl builds on a device, or that moves itself there."""

    def build(num_envs, device):
        spec = action().unsqueeze(0)
        return Specs(spec).to(device) if moved else Specs(spec, device)

    env = marl.make_env(build, 1, device=device)
    assert env.action_spec.device == torch.device(device)
    return env.contract


@on_both
def test_a_spec_keeps_its_class_and_meaning_there_and_back(device):
    def meaning(spec):
        return type(spec), Space.from_spec(spec, ("x",), ("x",), 0)

    for name, make in SPECS.items():
        with faithful_moves():
            moved = Composite(x=make()).to(device)["x"]
            assert moved.device == torch.device(device)
            assert meaning(make()) == meaning(moved) == meaning(moved.to("cpu")), name


@on_both
def test_picks_stay_picks_wherever_they_are_moved(device):
    moved = marl.picks(5, 2).to(device)
    assert type(moved) is PicksSpec and moved.device == torch.device(device)


@on_both
@pytest.mark.parametrize("moved", [False, True])
def test_a_users_env_keeps_its_contract_when_built_on_a_device_or_moved_there(device, moved):
    wanted = opened(SPECS["picks"], "cpu")
    assert wanted.groups[0].actions[0].among and wanted.groups[0].observations[0].kind == "integer"
    assert opened(SPECS["picks"], device, moved) == wanted


@on_both
@pytest.mark.parametrize("moved", [False, True])
def test_a_discrete_action_of_floats_is_refused_as_on_the_cpu(device, moved):
    with pytest.raises(marl.UserError, match="discrete Bounded with dtype float32"):
        opened(SPECS["discrete floats"], device, moved)


@on_both
@pytest.mark.parametrize("name", ["discrete floats", "unbounded discrete floats"])
def test_torchrl_is_left_as_it_is_and_still_needs_its_moves_mended(device, name):
    with pytest.raises(marl.UserError):
        opened(SPECS[name], device)
    assert not hasattr(Bounded.to, "__wrapped__") and not hasattr(Unbounded.to, "__wrapped__")
    assert SPECS[name]().to(device).domain == "continuous"
