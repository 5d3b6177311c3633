"""Settings for one group, and optimisers."""

import functools

import pytest
import torch
from torch import nn

import marl
from marl.algorithms.ppo import MAPPO
from marl.nets.stacking import MLP
from marl.randomness import Random
from marl.training.optimiser import Optimiser
from tests.support.shortcuts import ALGORITHMS, assert_identical_runs
from tests.workbench.networks import StateValue

ONE_STEP = {"frames": 32, "algo.minibatches": 1, "algo.anneal_frames": None}
EAGER = {"warmup_frames": 0, "updates": 2, "batch_size": 16, "buffer_size": 80}


def moves(run, algo="mappo", **config):
    """For each group, the largest change of a weight."""
    fresh = marl.make_policy(marl.make_env("referential"), algo, model=run.config["model"], **config)
    pairs = zip(marl.load(run, "last").actors, fresh.actors, strict=True)
    return [
        max((x - y).abs().max().item() for x, y in zip(a.parameters(), b.parameters(), strict=True)) for a, b in pairs
    ]


@pytest.mark.parametrize("algo", ["mappo", "gumbel"])
def test_adams_first_step_is_each_groups_own_learning_rate(brief, algo):
    config = {"frames": 32, "algo.lr": 0.01} | (ONE_STEP if algo == "mappo" else {})
    assert moves(brief(algo=algo, **config, **{"groups.speaker.algo.lr": 1e-4})) == pytest.approx(
        [1e-4, 0.01], rel=0.01
    )


def test_a_groups_rate_leaves_the_rest_of_a_step_as_it_was(brief):
    plain, own = (marl.load(brief(**ONE_STEP, groups=x)) for x in ({}, {"speaker": {"algo": {"lr": 1e-4}}}))
    torch.testing.assert_close(own.actors[1].state_dict(), plain.actors[1].state_dict())


def test_a_group_has_its_own_model(brief):
    groups = {"listener": {"model": {"hidden": [24], "listener": "gru"}}, "speaker": {"model": "lstm"}}
    run = brief(groups=groups)
    speaker, listener = marl.load(run).actors
    assert listener.body.hidden[0].weight.shape == (1, 64, 24) and speaker.body.hidden[0].weight.shape[2] == 64
    assert (speaker.encoder.state_size, listener.encoder.state_size) == (128, 0)
    assert_identical_runs(marl.resume(run, frames=96), brief(groups=groups, frames=96))


def test_a_key_of_the_loss_gives_a_group_a_learner_of_its_own(brief):
    row = brief(**{"groups.speaker.algo.entropy": 0.0, "groups.listener.critic": StateValue}).metrics[0]
    assert row["update/speaker/loss_entropy"] == 0
    assert row["update/listener/loss_entropy"] == pytest.approx(-0.15 * row["update/listener/entropy"])


@pytest.mark.slow
@pytest.mark.parametrize("listener", ["mappo", "maddpg"])
@pytest.mark.parametrize("speaker", ALGORITHMS)
def test_two_algorithms_train_their_own_groups_stack_and_resume(brief, speaker, listener):
    keys = {} if speaker in ("mappo", "ippo", "reinforce") else EAGER
    config = {"groups.speaker.algo": speaker, "groups": {"speaker": {"algo": keys}}, "algo": listener}
    run = brief(**config, seeds=[0, 1], run_dir="run")[0]
    assert all(moves(run, listener, groups={"speaker": {"algo": speaker}}))
    assert_identical_runs(marl.resume("run", frames=96)[1], brief(**config, seeds=[0, 1], frames=96)[1])


@pytest.mark.slow
def test_a_reinforce_speaker_and_a_supervised_listener_learn_together(cli):
    line = "train algo=gumbel groups.speaker.algo=reinforce groups.speaker.algo.entropy=0.02 frames=200_000 run_dir=run"
    assert "Learners: Reinforce for speaker; Gumbel for listener" in cli(line)[2]
    own = marl.Run("run").config["groups"]["speaker"]["algo"]
    assert (own["lr"], own["entropy"], own["steps"]) == (1e-2, 0.02, 2)  # The first is tuned for the task.
    assert marl.Run("run").summary["eval"]["success"] > 0.8


def test_a_central_critic_sees_the_actions_of_a_group_that_another_algorithm_trains(cli):
    lines = cli("explain algo=maddpg groups.speaker.algo=iddpg")[1].split(" for listener\n")
    assert "the agent's own action -> 32" in lines[0] and "every agent's action -> 37" in lines[1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"groups.speakr.algo.lr": 0.1}, "Did you mean 'speaker'"),
        ({"groups.speaker.lr": 0.1}, "Unknown config key 'groups.speaker.lr'"),
        ({"groups.speaker.algo.lr": -1}, "groups.speaker.algo.lr should be greater than 0"),
        ({"groups.speaker.algo.tau": 0.1}, "Unknown config key 'groups.speaker.algo.tau'"),
        ({"groups.speaker.algo.steps": 4}, "all groups share one rollout"),
        ({"groups.speaker.algo": "mapo"}, "groups.speaker.algo='mapo'.*Did you mean 'mappo'"),
        ({"groups.speaker.algo": "dial"}, "DIAL cannot train speaker: it also runs the actor of 'listener'"),
        ({"groups.speaker.model.hidden": [0]}, "groups.speaker.model.hidden should be"),
        ({"algo.optimiser": "sdg"}, "Did you mean 'sgd'"),
        ({"algo.optimiser": torch.optim.LBFGS}, "needs no closure"),
        ({"algo.optimiser": functools.partial(torch.optim.SGD, lr=1)}, "as algo.lr"),
        ({"algo.optimiser": functools.partial(torch.optim.SGD, momentum=-1)}, "cannot be SGD .* momentum"),
    ],
)
def test_a_mistake_is_named(brief, config, message):
    with pytest.raises(marl.UserError, match=message):
        brief(**config)


OPTIMISERS = [
    name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_seed_steps_as_torchs_optimiser_does_alone(name):
    kind, x = getattr(torch.optim, name), torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    stacked, rates = MLP(Random.from_seeds([0, 1]), (3, 4, 2), "tanh"), (0.1, 0.01)
    optimiser = Optimiser(
        {"actor": stacked}, [MAPPO(lr=lr, max_grad_norm=1e6, optimiser=kind) for lr in rates], x.device
    )
    w1, b1, w2, b2 = alone = [nn.Parameter(p[1].detach().clone()) for p in stacked.parameters()]
    theirs = kind(alone, lr=rates[1])
    for _ in range(3):
        optimiser.anneal(0)
        optimiser.differentiate(stacked(x).square().flatten(1).mean(1))
        optimiser.step()
        theirs.zero_grad()
        ((x[1] @ w1 + b1).tanh() @ w2 + b2).square().mean().backward()
        theirs.step()
    torch.testing.assert_close([p[1] for p in stacked.parameters()], alone, atol=2e-4, rtol=1e-3)


@pytest.mark.slow
def test_an_optimiser_from_the_command_line_needs_no_trust_and_resumes_exactly(cli, monkeypatch):
    line = "train algo.optimiser=rmsprop algo.optimiser.momentum=0.5 groups.listener.algo.optimiser=SGD"
    line += " seeds=[0,1] num_envs=8 eval.episodes=8"
    assert cli(f"{line} frames=32 run_dir=cut")[0] == cli(f"{line} frames=64 run_dir=whole")[0] == 0
    monkeypatch.setattr("marl.runs.trust._vouched", {})
    assert cli("resume cut frames=64")[0] == 0
    assert_identical_runs(marl.Run("cut/seed_1"), marl.Run("whole/seed_1"))
    assert marl.Run("cut/seed_1").config["groups"]["listener"]["algo"] == {"optimiser": {"_target_": "torch.optim.SGD"}}


@pytest.mark.slow
def test_a_compiled_run_leaves_only_torchs_optimiser_eager(brief, interpreted):
    traced, eager = (
        brief(compile=x, **{"algo.optimiser": torch.optim.AdamW, "algo.steps": 2}, frames=16) for x in (True, False)
    )
    assert list(traced.summary["eager_parts"]) == ["optimiser"]
    assert traced.metrics[1] == pytest.approx(eager.metrics[1], rel=1e-3, abs=1e-5)


def test_a_sweep_over_optimisers_has_plain_names_and_a_group_inherits_the_class(cli):
    small = "frames=1 num_envs=8 eval.episodes=8"
    assert "2 finished" in cli(f"train -m algo.optimiser=sgd,null {small} run_dir=sweep")[1]
    assert [marl.Run(f"sweep/algo.optimiser={name}").config["algo"]["optimiser"] for name in ("null", "sgd")] == [
        None,
        {"_target_": "torch.optim.sgd.SGD"},
    ]
    assert (
        "_target_: torch.optim.SGD\n        momentum: 0.5"
        in cli("train algo.optimiser=sgd groups.speaker.algo.optimiser.momentum=0.5 --cfg job")[1]
    )
    assert "Add algo.optimiser=NAME" in cli("train algo.optimiser.momentum=0.5")[2]
