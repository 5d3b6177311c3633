"""Every kind of task with every algorithm and model trains and reloads, or is refused with the reason."""

from pathlib import Path

import pytest

import marl
from marl.config.choices import choices
from tests.support import probes
from tests.support.plain_envs import Leavers, Line
from tests.support.shortcuts import ALGORITHMS, Q_LEARNING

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


def test_the_table_has_every_algorithm():
    assert sorted(ALGORITHMS) == choices("algo")


@pytest.mark.parametrize("model", choices("model"))
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("kind", DISCRETE | CONTINUOUS)
def test_cell(brief, kind, algo, model):
    task, config = (DISCRETE | CONTINUOUS)[kind], {"model": model, "frames": 32, "eval.episodes": 4}
    if kind in CONTINUOUS and algo in Q_LEARNING:
        with pytest.raises(marl.UserError, match="is continuous"):
            brief(task, algo, **config)
        assert not list(Path().iterdir())
    else:
        run = brief(task, algo, **config)
        assert run.metrics[0]["update/grad_norm_actor"] > 0
        assert marl.evaluate(marl.load(run, "last")) == run.summary["eval"]
