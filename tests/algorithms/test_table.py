"""Every kind of task with every algorithm and model trains and reloads, or is refused with the reason."""

from pathlib import Path

import pytest

import marl
from marl.config.choices import choices
from tests.support import probes
from tests.support.plain_envs import Leavers, Line
from tests.support.shortcuts import ALGORITHMS, Q_LEARNING, SHIPPED, THROUGH_MESSAGES

DISCRETE = {
    "turns": "referential",
    "moves and speaks": "reference",
    "plain TorchRL": Line,
    "VMAS": marl.VMAS(scenario="speaker_listener", continuous_actions=False, max_steps=3),
    "PettingZoo parallel": marl.PettingZoo(env=Leavers),
    "PettingZoo turn-based": marl.PettingZoo(env="pettingzoo.classic.tictactoe_v3"),
}
CONTINUOUS = {
    "hybrid": probes.Hybrid(),
    "Gymnasium": marl.Gymnasium(env="Pendulum-v1", options={"max_episode_steps": 3}),
}
MODELS, TEAM_MODELS = ["gru", "lstm", "mlp"], ["commnet", "gnn", "ic3net", "tarmac"]
WITH_TEAMS = ("moves and speaks", "PettingZoo turn-based")
"""The kinds in which every group has several agents."""


def test_the_table_has_every_algorithm_and_model():
    """GRPO needs a marl.Game and a language model needs text, so tests/text has those."""
    assert sorted(ALGORITHMS + SHIPPED + THROUGH_MESSAGES) == [x for x in choices("algo") if x != "grpo"]
    assert sorted(MODELS + TEAM_MODELS) == [x for x in choices("model") if x != "lm"]


def trains_and_reloads(brief, task, algo, model):
    config = {"model": model, "frames": 32, "eval.episodes": 4}
    config |= {"algo.unequal_rewards": True} if algo in ("vdn", "qmix", "pqn", "qplex") else {}
    # REINFORCE needs whole episodes.
    run = brief(task, algo, **config | ({"algo.steps": 26, "frames": 1} if algo == "reinforce" else {}))
    assert run.metrics[0]["update/grad_norm_actor"] > 0
    assert marl.evaluate(marl.load(run, "last")) == run.summary["eval"]


def is_refused(brief, task, algo, model, reason):
    with pytest.raises(marl.UserError, match=reason):
        brief(task, algo, model=model)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("algo", ALGORITHMS + SHIPPED + THROUGH_MESSAGES)
@pytest.mark.parametrize("kind", DISCRETE | CONTINUOUS)
@pytest.mark.sampled("kind", "algo", "model")
def test_cell(brief, kind, algo, model):
    task = (DISCRETE | CONTINUOUS)[kind]
    if (kind in CONTINUOUS and algo in (*Q_LEARNING, "pqn", "qplex")) or (algo in THROUGH_MESSAGES and kind != "turns"):
        is_refused(brief, task, algo, model, r"is continuous|on a channel")
    else:
        trains_and_reloads(brief, task, algo, model)


@pytest.mark.parametrize("model", TEAM_MODELS)
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("kind", WITH_TEAMS)
@pytest.mark.sampled("kind", "algo", "model")
def test_cell_of_a_team(brief, kind, algo, model):
    if algo in ("mappo", "ippo", "reinforce"):
        trains_and_reloads(brief, DISCRETE[kind], algo, model)
    else:
        is_refused(brief, DISCRETE[kind], algo, model, "needs an on-policy policy gradient")


@pytest.mark.parametrize("kind", [kind for kind in DISCRETE | CONTINUOUS if kind not in WITH_TEAMS])
@pytest.mark.sampled(every=3)
def test_a_team_model_is_refused_for_a_group_of_one(brief, kind):
    is_refused(brief, (DISCRETE | CONTINUOUS)[kind], "mappo", "commnet", "has only one")
