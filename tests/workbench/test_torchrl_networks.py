"""TorchRL's modules as a group's network or critic."""

import functools

import pytest
import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl.modules import (
    MaskedCategorical,
    MultiAgentMLP,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

import marl
from marl.games.spread import Spread
from marl.nets.models import MLP
from tests.support import probes
from tests.support.shortcuts import assert_identical_runs, collect, trainer

SPREAD, CONTINUOUS = Spread(max_steps=3), Spread(max_steps=3, continuous_actions=True)


def plain(observation, action):
    return nn.Sequential(nn.Linear(observation.shape[0], 8), nn.Tanh(), nn.Linear(8, action.n))


def module(observation, action, reads="observation"):
    return TensorDictModule(plain(observation, action), [reads], ["logits"])


def categorical(observation, action, kind=Categorical):
    return ProbabilisticActor(module(observation, action), ["logits"], distribution_class=kind)


def masked(observation, action):
    keys = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(module(observation, action), keys, distribution_class=MaskedCategorical)


def values(observation, action):
    return QValueActor(plain(observation, action), spec=action)


def gaussian(observation, action):
    layers = nn.Sequential(nn.Linear(observation.shape[0], 2 * action.shape[0]), NormalParamExtractor())
    parameters = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal)


def multi_agent(observation, action, n_agents, shared=True):
    layers = MultiAgentMLP(observation.shape[0], action.n, n_agents, centralized=False, share_params=shared, depth=1)
    logits = TensorDictModule(layers, [("agent", "observation")], [("agent", "logits")])
    return ProbabilisticActor(logits, [("agent", "logits")], [("agent", "action")], distribution_class=Categorical)


def unshared(observation, action, n_agents):
    return multi_agent(observation, action, n_agents, shared=False)


def hybrid(observation, action):
    heads = [TensorDictModule(nn.LazyLinear(2 if name == "fire" else 3), ["observation"], [name]) for name in action]
    return TensorDictSequential(*heads)


def critic(observation):
    return ValueOperator(torchrl.modules.MLP(observation.shape[0], 1, num_cells=[8]))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("task", "algo", "network"),
    [
        (SPREAD, "mappo", module),
        (SPREAD, "mappo", categorical),
        (probes.Masked(), "ippo", masked),
        (SPREAD, "iql", values),
    ],
)
def test_it_trains_just_as_the_plain_module_inside_it(brief, task, algo, network):
    wrapped, inside = (brief(task, algo, seeds=[0, 1], model={"network": x})[1] for x in (network, plain))
    assert wrapped.metrics == inside.metrics


def test_a_dict_of_actions_has_an_out_key_for_each(brief):
    run = brief(probes.Hybrid(), model={"network": hybrid})
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]


def test_a_tanh_normal_keeps_its_mean_and_its_deviation():
    run = trainer(CONTINUOUS, marl.MAPPO(steps=2), MLP(network=gaussian))
    batch, (actor,) = collect(run), run.policy.actors
    (head,), theirs = actor(batch).heads, actor.encoder.network.module.module
    wanted = theirs(TensorDict(observation=batch["agent", "observation"]))
    assert head.raw.allclose(wanted["loc"], atol=1e-6) and head.log_scale.exp().allclose(wanted["scale"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "network"),
    [
        (SPREAD, categorical),
        (SPREAD, multi_agent),
        (SPREAD, unshared),
        (CONTINUOUS, gaussian),
    ],
)
def test_it_is_stacked_compiled_resumed_and_exported(brief, interpreted, task, network):
    train = functools.partial(brief, task, model={"network": network, "critic": critic})
    stack, whole = train(seeds=[0, 1], run_dir="stack"), train(seeds=[0, 1], frames=96)
    for ours, alone in zip(stack[1].metrics, train(seed=1).metrics, strict=True):
        assert ours == pytest.approx(alone, rel=2e-3, abs=2e-4)
    before = list(marl.load(stack[1], "last").actors[0].encoder.parameters())
    assert_identical_runs(marl.resume("stack", frames=96)[1], whole[1])
    assert before and not any(map(torch.equal, before, marl.load(whole[1], "last").actors[0].encoder.parameters()))
    assert marl.export_policy(whole[1], "out")["agent"]["verified"]["decisions"] >= 8
    if network is not unshared:  # TorchRL swaps its weights in Python.
        assert train(compile=True, frames=16, **{"algo.steps": 2}).summary["eager_parts"] == {}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (functools.partial(module, reads="pixels"), "reads 'pixels', but its in_keys can only be 'observation'"),
        (functools.partial(categorical, kind=Normal), "must be a Categorical, a TanhNormal or a TanhDelta"),
    ],
)
def test_what_cannot_be_kept_is_refused(brief, network, message):
    with pytest.raises(marl.UserError, match=message):
        brief(SPREAD, model={"network": network})
