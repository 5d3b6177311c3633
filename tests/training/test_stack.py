import pytest
import torch

import marl
from marl.algorithms.ddpg import MADDPG
from marl.algorithms.ppo import IPPO, MAPPO
from marl.algorithms.q_learning import IQL, QMIX
from marl.algorithms.sac import MASAC
from marl.games.referential import Referential
from marl.nets.models import GRU, MLP
from marl.nets.stacking import split_state
from tests.support import probes
from tests.support.shortcuts import collect, trainer

OFF_POLICY = {"steps": 8, "warmup_frames": 0, "updates": 2, "batch_size": 32, "max_grad_norm": 0.1}
CASES = [
    (Referential(), MAPPO(steps=8, max_grad_norm=0.1, epochs=1), MLP()),
    (Referential(), MADDPG(**OFF_POLICY), MLP(normalise=True)),
    (Referential(), IQL(**OFF_POLICY), MLP()),
    (probes.Walk(), IPPO(steps=8, epochs=1), GRU(share_parameters=False, normalise=True)),
    (probes.Walk(), QMIX(**OFF_POLICY), GRU()),
    (probes.Hybrid(), MASAC(**OFF_POLICY), MLP()),
    (probes.Picture(), MAPPO(steps=8, epochs=1), MLP()),
]


def state_of(run, index):
    return split_state(run.learner.networks.state_dict(), index, len(run.rng))


@pytest.mark.parametrize(("task", "algo", "model"), CASES)
def test_a_seed_in_a_stack_is_that_seed_alone(task, algo, model):
    stacked, alone = trainer(task, algo, model, seeds=(3, 7, 5)), trainer(task, algo, model, seeds=(7,))
    torch.testing.assert_close(state_of(stacked, 1), state_of(alone, 0), rtol=0, atol=0)
    ours, theirs = collect(stacked), collect(alone)
    torch.testing.assert_close(ours[1].to_dict(), theirs[0].to_dict())
    assert not (ours[0] == ours[1]).all()
    assert stacked.iterate()[1] == pytest.approx(alone.iterate()[0], rel=1e-3, abs=1e-6)
    # Adam's steps are 1e-3 each.
    torch.testing.assert_close(state_of(stacked, 1), state_of(alone, 0), rtol=1e-4, atol=5e-5)
    assert stacked.validate(stacked.policy)[1] == pytest.approx(alone.validate(alone.policy)[0], rel=1e-4)


@pytest.mark.parametrize(("task", "algo", "model"), CASES)
def test_a_seed_does_not_depend_on_its_neighbour(task, algo, model):
    runs = [trainer(task, algo, model, seeds=(0, other)) for other in (1, 2)]
    for run in runs * 3:
        run.iterate()
    torch.testing.assert_close(state_of(runs[0], 0), state_of(runs[1], 0), rtol=0, atol=0)


def test_each_seed_leaves_an_ordinary_run(brief):
    runs = brief(seeds=[4, 2], run_dir="stack")
    assert [(str(run.dir), run.summary["seed"], run.config["seed"]) for run in runs] == [
        ("stack/seed_4", 4, 4),
        ("stack/seed_2", 2, 2),
    ]
    assert marl.evaluate(marl.load(runs[1])) == runs[1].summary["eval"]
    assert marl.resume(runs[1], frames=96).summary["frames"] == 96
    assert [run.summary["frames"] for run in marl.resume("stack", frames=128)] == [128, 128]
    with pytest.raises(marl.UserError, match="stack/seed_2"):
        marl.load("stack")
